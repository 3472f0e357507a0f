// From torch's stable types to nybble's.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <sstream>
#include <vector>

#include "nybble/nybble.h"

namespace nybble::ops {

using torch::stable::Tensor;

/// A WeightSpec as the ops take it: n, k, bits, group size, has zero points, dtype,
/// paired, sorted k, inputs, sparse.
using SpecFields = std::vector<int64_t>;

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  throw InvalidArgument(text.str());
}

WeightSpec to_spec(const SpecFields& fields);
Weight to_weight(const Tensor& packed, const SpecFields& fields);

/// `name` is the argument's, for errors.
MutableTensorView to_view(const char* name, const Tensor& tensor);
std::optional<MutableTensorView> to_view(const char* name, const std::optional<Tensor>& tensor);

/// With the data, the dtype and the device alone.
MutableTensorView shapeless_view(const char* name, const Tensor& tensor);

/// Sees `[..., cols]` as a matrix, if its rows are contiguous and evenly spaced.
std::optional<MutableTensorView> to_rows(const char* name, const Tensor& tensor);

/// The tensor, or a copy if its elements are not aligned, as those mapped from a file may be.
Tensor aligned(const Tensor& tensor);

/// The tensor, or a copy if its heads are not contiguous and aligned.
Tensor with_aligned_heads(const Tensor& tensor);

/// An operand as a matrix with contiguous rows, copied if need be.
struct Input {
  Tensor owner;
  TensorView view;

  static Input of(const char* name, const Tensor& tensor);

  /// Of a tensor with one dimension.
  TensorView vector() const {
    return TensorView::vector(view.data, view.dtype, view.device, view.shape[1]);
  }
};

/// As `to_rows`, for a tensor that cannot be copied.
MutableTensorView result_rows(const char* name, const Tensor& tensor);

/// `[..., cols]` for an x of `[..., k]`.
std::vector<int64_t> shape_like(const char* name, const Tensor& x, int64_t cols);

void check_shape(const char* name, const Tensor& tensor, const std::vector<int64_t>& shape);

/// An uninitialised contiguous tensor on a device.
Tensor allocate(const std::vector<int64_t>& shape, DType dtype, Device device);

/// Scratch memory, or none if `bytes` is 0.
std::optional<Tensor> allocate_workspace(int64_t bytes, Device device);

/// torch's current stream.
Stream current_stream(Device device);

}  // namespace nybble::ops
