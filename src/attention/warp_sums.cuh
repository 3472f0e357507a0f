// Passes the sums of warps that divided a unit's keys through shared memory, and adds them up.
#pragma once

#include "attention/decode_product.cuh"

namespace nybble::attn {

template <class Shape>
struct WarpSums {
  using Product = StepProduct<Shape>;

  ptx::SharedAddress sums;  ///< `Shape::kSumBytes` for each warp.
  ptx::SharedAddress totals;

  /// `rows` counts from the warp's first.
  __device__ __forceinline__ void put(int warp, int rows, const typename Product::Sums& own,
                                      const RowTotals (&own_totals)[2]) const {
    const int row = threadIdx.x % 32 / 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (row + 8 * r >= rows) break;
      Product::put(own, sums + warp * Shape::kSumBytes, r);
      totals_of(warp, row + 8 * r) = own_totals[r];
    }
  }

  /// Four columns of one of the unit's rows, whose keys `2^key_shift` warps divided.
  __device__ __forceinline__ Partial add_up(unsigned row, unsigned col, int key_shift) const {
    constexpr int kMostParts = kDecodeWarps / Shape::kColWarps;
    const int first_warp = (row / kWarpRows * Shape::kColWarps + col / Shape::kCols) << key_shift;
    const ptx::SharedAddress first =
        sums + Product::sum_offset(row % kWarpRows, col % Shape::kCols);
    Partial parts[kMostParts];
#pragma unroll
    for (int i = 0; i < kMostParts; ++i) {
      const bool exists = i >> key_shift == 0;
      const int warp = first_warp + (exists ? i : 0);
      const auto four = ptx::shared_at<float4>(first + warp * Shape::kSumBytes);
      const auto [weights, unit, unused] = totals_of(warp, row % kWarpRows);
      parts[i] = {{exists ? weights.top : -INFINITY, weights.sum},
                  {four.x * unit, four.y * unit, four.z * unit, four.w * unit}};
    }
    return Partial::sum(parts);
  }

 private:
  __device__ RowTotals& totals_of(int warp, int row) const {
    return ptx::shared_at<RowTotals>(totals + 16 * (warp * kWarpRows + row));
  }
};

}  // namespace nybble::attn
