#pragma once

#include <optional>

#include "nybble/tensor.h"
#include "nybble/weight.h"

namespace nybble {

/// The most rows that `x` may have.
inline constexpr int64_t kMaxTokens = (int64_t{1} << 31) - 1;

struct LinearOptions {
  std::optional<TensorView> bias;  ///< `[n]`, contiguous.
};

/// `out = x @ weight.T + bias`, summed in fp32 and rounded once.
///
/// `x` is `[m, k]` and `out` is `[m, n]`, both with contiguous rows at any distance. All tensors
/// have the weight's dtype and device, and `out` overlaps none of the others. The call allocates
/// nothing and does not wait for `stream`.
void linear(const TensorView& x, const Weight& weight, const MutableTensorView& out,
            const LinearOptions& options = {}, Stream stream = nullptr);

}  // namespace nybble
