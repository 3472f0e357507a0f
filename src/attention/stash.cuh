// Holds what earlier runs of keys gave a lane's two rows, in fp32.
//
// FP8 products keep only 14 bits of their sums, and e4m3 weights end 2^-18 below the top one. So
// they take a short run of keys at a time, each with a softmax of its own.
#pragma once

#include "attention/softmax.cuh"
#include "ptx/shared.cuh"

namespace nybble::attn {

template <int kCount>
class Stash {
 public:
  /// `data` has room for the sums of a warpgroup.
  __device__ explicit Stash(ptx::SharedAddress data)
      : data_(data + threadIdx.x % 128 * sizeof(float4)) {}

  __device__ __forceinline__ void put(const float (&sums)[kCount], const RowTotals (&totals)[2]) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) four(i) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    for (int r = 0; r < 2; ++r) totals_[r] = totals[r];
  }

  /// Adds what was last put to another run's results.
  __device__ __forceinline__ void add_to(float (&sums)[kCount], RowTotals (&totals)[2]) const {
    float own[2];
    float held[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Partial all = Partial::sum<2>(
          {{totals[r].weights, {totals[r].unit}}, {totals_[r].weights, {0, totals_[r].unit}}});
      own[r] = all.values[0];
      held[r] = all.values[1];
      totals[r] = {all.weights};
    }
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const auto earlier = std::bit_cast<std::array<float, 4>>(four(i));
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] = sums[i + j] * own[j / 2] + earlier[j] * held[j / 2];
    }
  }

 private:
  __device__ float4& four(int first) const {
    return ptx::shared_at<float4>(data_ + first * 128 * sizeof(float));
  }

  ptx::SharedAddress data_;
  RowTotals totals_[2];
};

}  // namespace nybble::attn
