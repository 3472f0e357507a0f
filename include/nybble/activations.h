#pragma once

#include "nybble/tensor.h"

namespace nybble {

/// Rounds each row of `x`, `[m, k]` in fp16, bf16 or fp32, to `out`, `[m, k]` in int8 or e4m3. Both
/// have contiguous rows. `scales`, fp32 `[m]`, gets what a stored 1 is worth: the row's largest
/// magnitude over 127 or 448. The call allocates nothing and does not wait for `stream`.
void quantize_activations(const TensorView& x, const MutableTensorView& out,
                          const MutableTensorView& scales, Stream stream = nullptr);

/// The same with a given scale, one value or `[m]`. Values beyond its range saturate.
void quantize_activations(const TensorView& x, const MutableTensorView& out, const Scale& scale,
                          Stream stream = nullptr);

}  // namespace nybble
