// What the kernels on wgmma share. A warpgroup has 64 rows, and each lane two of them
// (softmax.cuh).
#pragma once

#include "attention/queries.cuh"
#include "attention/shares.h"
#include "attention/softmax.cuh"
#include "device/slabs.h"
#include "ptx/sync.cuh"
#include "ptx/wgmma.cuh"

namespace nybble::attn {

inline constexpr int kGroupRows = 64;
inline constexpr int kGroupSlabBytes = kGroupRows * kSlabRowBytes;

/// The lane's row r, within its warpgroup.
__device__ inline int lane_row(int r) {
  return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * r;
}

/// Makes a warpgroup's queries fp16 in place, and folds what they are then worth into the scales of
/// the lane's rows. A scale above 0 stays so, which keeps all warps on one path.
template <int kSlabs>
__device__ __forceinline__ void convert_queries(DType dtype, ptx::SharedAddress queries,
                                                float (&scales)[2], int barrier) {
  const int lane = threadIdx.x % 32;
#pragma unroll(kSlabs > 4 ? 1 : 4)
  for (int i = 0; i < 4; ++i) {
    const int row = lane_row(0) / 16 * 16 + 4 * i + lane / 8;
    const float factor =
        convert_query<kSlabs, kGroupRows>(dtype, queries, row, [&](int col, uint4 eight) {
          ptx::shared_at<uint4>(queries + Slabs{kGroupRows}.offset(row, col)) = eight;
        });
    const float own = __shfl_sync(~0U, factor, lane / 4 % 4 * 8);
    for (int r = 0; r < 2; ++r) {
      float& scale = scales[r];
      if (2 * r + lane / 16 == i) scale = scale > 0 ? fmaxf(scale * own, FLT_MIN) : scale * own;
    }
  }
  ptx::fence_async_proxy();
  ptx::named_barrier(barrier, 128);
}

/// Starts the products of kCols of a warpgroup's queries with a tile of keys, as one group. With
/// kAdds they add to the scores.
template <class T, int kCols, int kAdds = 0, int kCount>
__device__ __forceinline__ void start_scores(float (&scores)[kCount], ptx::SharedAddress queries,
                                             ptx::SharedAddress keys) {
  // Or else every step's descriptor would be made ahead of the caller's loop, and spill.
  const uint64_t a =
      ptx::swizzled_rows(kCols * sizeof(T) <= kSlabRowBytes ? queries : ptx::warp_uniform(queries));
  const uint64_t b = ptx::swizzled_rows(keys);
  ptx::wgmma_fence();
  ptx::wgmma<T, kAdds>(scores, a, b);
#pragma unroll
  for (int step = 1; step < kCols * static_cast<int>(sizeof(T)) / 32; ++step) {
    ptx::wgmma<T>(scores, a + (step / 4 * kGroupSlabBytes + step % 4 * 32) / 16,
                  b + (step / 4 * 2 * kCount * kSlabRowBytes + step % 4 * 32) / 16);
  }
  ptx::wgmma_commit();
}

/// `factor` times four adjacent sums of the lane's row 0, out of 16 columns from `col` on. Lanes
/// trade pairs for that.
class LaneQuad {
 public:
  // Unless pinned, each format's code would share one copy of the first steps, and spill it.
  __device__ explicit LaneQuad(float factor) : t_(ptx::pinned(threadIdx.x % 4)), factor_(factor) {}

  __device__ int first_col() const { return t_ % 2 * 8 + t_ / 2 * 4; }

  template <int kCount>
  __device__ __forceinline__ void read(float (&four)[4], const float (&sums)[kCount],
                                       int col) const {
    const float* pairs = &sums[col / 2];
    const bool is_odd = t_ % 2 == 1;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float other = __shfl_xor_sync(~0U, is_odd ? pairs[i] : pairs[4 + i], 1);
      four[i] = factor_ * (is_odd ? other : pairs[i]);
      four[2 + i] = factor_ * (is_odd ? pairs[4 + i] : other);
    }
  }

  /// Stores the whole row, as far as its first `cols` columns.
  template <int kRow = 0, class T, int kCount>
  __device__ __forceinline__ void store(T* row, const float (&sums)[kCount], int cols) const {
#pragma unroll
    for (int col = 0; col < 2 * kCount; col += 16) {
      const bool exists = col < cols - first_col();
      T* target = row + first_col() + col;
      if constexpr (sizeof(T) == 2) {
        const auto pair = [&](int i) {
          return T::pair(factor_ * sums[col / 2 + i], factor_ * sums[col / 2 + i + 1]);
        };
        const uint2 own{pair(2 * kRow), pair(2 * kRow + 4)};
        const uint32_t other = __shfl_xor_sync(~0U, t_ % 2 == 1 ? own.x : own.y, 1);
        const uint2 four = t_ % 2 == 1 ? uint2{other, own.y} : uint2{own.x, other};
        if (exists) *reinterpret_cast<uint2*>(target) = four;
      } else {
        static_assert(kRow == 0);
        float four[4];
        read(four, sums, col);
        Quad<T>::from(four).template write<4, true>(target, 4, exists);
      }
    }
  }

 private:
  unsigned t_;
  float factor_;
};

/// Leaves some columns of the lane's row 0 for the kernel that merges parts.
template <int kCount>
__device__ __forceinline__ void store_part(const PartStore& store, int place, int row, Range cols,
                                           const float (&sums)[kCount], RowTotals totals) {
  LaneQuad(totals.unit)
      .store(reinterpret_cast<Float32*>(store.sums(place, row)) + cols.first, sums, cols.count);
  store.put(place, row, totals.weights);
}

/// Where one of a lane's rows of sums goes, as a query's results from `first_col` on.
class OutputRow {
 public:
  OutputRow() = default;

  /// Stores its statistics.
  __device__ __forceinline__ OutputRow(const Problem& problem, Query query, bool exists,
                                       RowTotals totals, int first_col)
      : query_(query), first_col_(first_col), cols_(exists ? problem.dv - first_col : 0) {
    const bool leads = exists && first_col == 0 && threadIdx.x % 4 == 0;
    factor_ = totals.unit * problem.output.normalize(query, totals.weights, leads);
    __syncwarp();
  }

  template <class T>
  __device__ static bool has_format(const Output& output) {
    return output.dtype == (std::is_same_v<T, Float16> ? DType::kFloat16 : DType::kBFloat16);
  }

  template <class T, int kRow = 0, int kCount>
  __device__ __forceinline__ void store_as(const Output& output,
                                           const float (&sums)[kCount]) const {
    T* row = reinterpret_cast<T*>(output.out.at(query_.sequence, query_.token, query_.head));
    LaneQuad(factor_).store<kRow>(row + first_col_, sums, cols_);
  }

  /// Stores row 0 in any format. That takes a loop, in which the sums that are left move to the
  /// front.
  template <int kCount>
  __device__ __forceinline__ void store(const Output& output, float (&sums)[kCount]) const {
    const LaneQuad quad(factor_);
#pragma unroll 1
    for (int done = 0; done < 2 * kCount; done += 16) {
      float four[4];
      quad.read(four, sums, 0);
      const int col = done + quad.first_col();
      const float top = LaneBlockMax{~0U}(col, Output::top_magnitude(four));
      if (col < cols_)
        output.store(query_, first_col_ + col, four,
                     [top](int /*col*/, float /*own*/) { return top; });
      __syncwarp();
#pragma unroll
      for (int i = 8; i < kCount; i += 4) {
        sums[i - 8] = sums[i];
        sums[i - 7] = sums[i + 1];
      }
    }
  }

 private:
  Query query_;
  int first_col_ = 0;
  int cols_ = 0;
  float factor_ = 0;
};

/// Calls `function` for row 0, then moves row 1's sums into its place and calls it again. That
/// halves the code.
template <int kCount, class Function>
__device__ __forceinline__ void for_each_row(float (&sums)[kCount], const Function& function) {
#pragma unroll 1
  for (int r = 0; r < 2; ++r) {
    function(r);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      sums[i] = sums[i + 2];
      sums[i + 1] = sums[i + 3];
    }
  }
}

}  // namespace nybble::attn
