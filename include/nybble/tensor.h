#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <ostream>
#include <type_traits>

#include "nybble/device.h"

namespace nybble {

enum class DType { kFloat16, kBFloat16, kFloat32, kUInt8, kInt32, kFloat8E4M3, kInt8 };

constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? 2 : 1;
}

std::ostream& operator<<(std::ostream& stream, DType dtype);

/// A strided array in memory that the caller owns. Strides count elements.
template <class Void>
struct BasicTensorView {
  static constexpr int kMaxRank = 4;

  Void* data = nullptr;
  DType dtype = DType::kFloat16;
  Device device;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};

  static BasicTensorView vector(Void* data, DType dtype, Device device, int64_t size) {
    return {data, dtype, device, 1, {size}, {1}};
  }

  static BasicTensorView matrix(Void* data, DType dtype, Device device, int64_t rows, int64_t cols,
                                int64_t row_stride) {
    return {data, dtype, device, 2, {rows, cols}, {row_stride, 1}};
  }

  static BasicTensorView matrix(Void* data, DType dtype, Device device, int64_t rows,
                                int64_t cols) {
    return matrix(data, dtype, device, rows, cols, cols);
  }

  /// An array of any rank whose elements follow each other.
  static BasicTensorView contiguous(Void* data, DType dtype, Device device,
                                    std::initializer_list<int64_t> sizes) {
    BasicTensorView view{data, dtype, device, static_cast<int>(sizes.size())};
    int64_t stride = 1;
    for (int dim = view.rank - 1; dim >= 0; stride *= view.shape[dim--]) {
      view.shape.at(dim) = sizes.begin()[dim];
      view.strides[dim] = stride;
    }
    return view;
  }

  /// A writable view serves wherever a read-only one is asked for.
  template <class Other, class = std::enable_if_t<std::is_const_v<Other>>>
  operator BasicTensorView<Other>() const {
    return {data, dtype, device, rank, shape, strides};
  }
};

using TensorView = BasicTensorView<const void>;
using MutableTensorView = BasicTensorView<void>;

/// A factor from the host, or float32 in device memory, which kernels read when they run.
struct Scale {
  float value = 1;
  std::optional<TensorView> tensor{};  ///< Takes the place of `value`.
};

}  // namespace nybble
