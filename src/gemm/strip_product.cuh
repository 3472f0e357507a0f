// One warp's products in the strip kernel. Both forms leave their sums as [token][row].
#pragma once

#include "gemm/strip_copy.cuh"
#include "gemm/strip_plan.h"
#include "ptx/mma.cuh"

namespace nybble::gemm {

inline constexpr int kStripXOffset = StripPlan::kRows * kSlabRowBytes;  ///< Within a stage.

__device__ inline ptx::SharedAddress strip_sum(ptx::SharedAddress sums, int token, int row) {
  return sums + 4 * (token * StripPlan::kRows + row);
}

/// On the tensor cores.
template <class T>
class StripProduct {
 public:
  __device__ __forceinline__ void accumulate(ptx::SharedAddress stage, int /*tokens*/) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int byte = 0; byte < kSlabRowBytes; byte += 32) {
      uint32_t b[4];
      ptx::ldmatrix_x4(b, stage + kStripXOffset +
                              slab_offset(lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16));
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        uint32_t a[4];
        ptx::ldmatrix_x4(a, stage + slab_offset(16 * tile + lane % 16, byte + lane / 16 * 16));
        ptx::mma_m16n8k16<T>(sums_[tile][0], a, b[0], b[1]);
        ptx::mma_m16n8k16<T>(sums_[tile][1], a, b[2], b[3]);
      }
    }
  }

  __device__ __forceinline__ void put(ptx::SharedAddress sums) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int token = i / 4 % 2 * 8 + lane % 4 * 2 + i % 2;
      const int row = i / 8 * 16 + i / 2 % 2 * 8 + lane / 4;
      ptx::shared_at<float>(strip_sum(sums, token, row)) = sums_[i / 8][i / 4 % 2][i % 4];
    }
  }

 private:
  float sums_[2][2][4] = {};
};

/// In true fp32. Lane 4g + t has the rows from 4g on, and every fourth piece of them.
template <>
class StripProduct<Float32> {
 public:
  __device__ __forceinline__ void accumulate(ptx::SharedAddress stage, int tokens) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int byte = 64 * half + lane % 4 * 16;
      float4 weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        weights[i] = ptx::shared_at<float4>(stage + slab_offset(lane / 4 * 4 + i, byte));
#pragma unroll
      for (int token = 0; token < StripPlan::kTokens; ++token) {
        if (token % 4 == 0 && token >= tokens) break;
        const float4 x = ptx::shared_at<float4>(stage + kStripXOffset + slab_offset(token, byte));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float4 w = weights[i];
          float& sum = sums_[token][i];
          sum = fmaf(w.w, x.w, fmaf(w.z, x.z, fmaf(w.y, x.y, fmaf(w.x, x.x, sum))));
        }
      }
    }
  }

  // Each of a row's four lanes keeps half of its sums and passes on the other half, twice.
  __device__ __forceinline__ void put(ptx::SharedAddress sums) const {
    const int lane = threadIdx.x % 32;
    const auto fold = [&](float first, float second, int bit) {
      const bool upper = (lane & bit) != 0;
      return (upper ? second : first) + __shfl_xor_sync(~0U, upper ? first : second, bit);
    };
#pragma unroll
    for (int token = 0; token < StripPlan::kTokens; ++token) {
      const float (&four)[4] = sums_[token];
      ptx::shared_at<float>(strip_sum(sums, token, lane)) =
          fold(fold(four[0], four[1], 1), fold(four[2], four[3], 1), 2);
    }
  }

 private:
  float sums_[StripPlan::kTokens][4] = {};
};

}  // namespace nybble::gemm
