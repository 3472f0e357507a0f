#pragma once

#include <cstdint>

#include "runtime/host_device.h"

namespace nybble::gemm {

/// A matrix with contiguous rows.
struct Rows {
  void* data = nullptr;
  int64_t stride = 0;
  DType dtype = DType::kBFloat16;

  /// A single row may claim any stride. It gets `single_stride`.
  static Rows of(const TensorView& view, int64_t single_stride = 0) {
    return {const_cast<void*>(view.data),
            view.rank == 2 && view.shape[0] > 1 ? view.strides[0] : single_stride, view.dtype};
  }

  template <class T = uint16_t>
  NYBBLE_HD T* at(int64_t row, int col) const {
    return static_cast<T*>(data) + row * stride + col;
  }

  /// The same where the dtype is known only at run time.
  NYBBLE_HD char* address(int64_t row, int col) const {
    return static_cast<char*>(data) + (row * stride + col) * size_of(dtype);
  }

  /// Whether every row starts at a multiple of so many elements.
  bool is_aligned(int64_t elements) const {
    return reinterpret_cast<uintptr_t>(data) % (elements * size_of(dtype)) == 0 &&
           stride % elements == 0;
  }

  Rows from(int64_t row) const { return {data == nullptr ? data : address(row, 0), stride, dtype}; }
};

}  // namespace nybble::gemm
