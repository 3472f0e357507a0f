// Fills a slab of the strip kernel from a matrix with any strides. Used by a whole warp.
#pragma once

#include "device/slabs.h"
#include "ptx/copy.cuh"

namespace nybble::gemm {

/// Copies whole slabs of aligned rows. It finds the rows once, for all their slabs.
template <int kRows>
class PieceCopier {
 public:
  /// `row_at(i)` points to the first value of row i. Rows from `rows` on repeat the last one.
  template <class RowAt>
  __device__ __forceinline__ void open(const RowAt& row_at, int rows) {
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const int row = min(4 * i + static_cast<int>(threadIdx.x % 32 / 8), rows - 1);
      sources_[i] = ptx::pinned(reinterpret_cast<uintptr_t>(row_at(row)) + threadIdx.x % 8 * 16);
    }
    rows_ = rows;
  }

  __device__ __forceinline__ void copy(ptx::SharedAddress slab, int byte) const {
    slab += first_;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      if (4 * i < rows_)
        ptx::cp_async_16((slab ^ i % 2 * 64) + 4 * i * kSlabRowBytes,
                         reinterpret_cast<const char*>(sources_[i] + byte));
    }
  }

 private:
  int first_ = ptx::pinned(slab_offset(threadIdx.x % 32 / 8, threadIdx.x % 8 * 16));
  int rows_ = 0;
  uintptr_t sources_[kRows / 4];
};

/// Copies a slab value by value, with zeros from column `cols` on. Lanes lie down the rows if
/// kDown, and else along the columns, which are then contiguous.
template <class T, int kRows, bool kDown, class RowAt>
__device__ __forceinline__ void copy_values(ptx::SharedAddress slab, const RowAt& row_at, int rows,
                                            int cols, int64_t col_stride) {
  constexpr int kCols = kSlabRowBytes / sizeof(T);
  constexpr int kCount = kRows * kCols / 32;
  const int lane = threadIdx.x % 32;
  const auto for_each_value = [&](const auto& function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = kDown ? lane % kRows : 32 * i / kCols;
      const int col = kDown ? (32 * i + lane) / kRows : 32 * i % kCols + lane;
      const T* source = row_at(min(row, rows - 1)) + min(col, cols - 1) * (kDown ? col_stride : 1);
      function(i, slab + slab_offset(row, col * sizeof(T)), source, col < cols);
    }
  };
  if constexpr (sizeof(T) == 4) {
    for_each_value([](int /*i*/, ptx::SharedAddress target, const T* source, bool exists) {
      ptx::cp_async_or_zero<4>(target, source, exists);
    });
  } else {
    uint16_t values[kCount];
    for_each_value([&](int i, ptx::SharedAddress, const T* source, bool) {
      values[i] = __ldcg(&source->bits);
    });
    for_each_value([&](int i, ptx::SharedAddress target, const T*, bool exists) {
      ptx::shared_at<uint16_t>(target) = exists ? values[i] : 0;
    });
  }
}

}  // namespace nybble::gemm
