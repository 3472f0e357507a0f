// A lane's scales and zero points in a block of a w4a8 weight.
#pragma once

#include "formats/decode.cuh"
#include "gemm/problem.h"

namespace nybble::gemm {

template <bool kSmallGroups>
class PairScales {
 public:
  __device__ explicit PairScales(const WeightOperand& weight)
      : weight_(weight), row_(ptx::pinned(ptx::fresh_lane() / kPairLanes * 2)) {}

  /// Makes the int8 A operands for all spans. `params` is the block's.
  __device__ __forceinline__ void decode(uint32_t (&a)[kChunkSpans][4], const LaneCodes<4>& codes,
                                         ptx::SharedAddress params) const {
    if (!weight_.layout.has_zeros)
      return codes.decode_int8(a, [](int /*span*/) { return SymmetricNibbleDecoder(); });
    codes.decode_int8(a, [&](int span) {
      return NibbleDecoder(
          ptx::shared_at<uint16_t>(params + Layout::zero_offset(groups(), group_of(span), row_)));
    });
  }

  /// What those are worth in the even and the odd row.
  __device__ float2 read(ptx::SharedAddress params, int span) const {
    const auto both = ptx::shared_at<uint32_t>(params + Layout::scale_offset(group_of(span), row_));
    const float unit = weight_.layout.has_zeros ? 1 : 1 / SymmetricNibbleDecoder::kFactor;
    const auto value = [&](uint16_t bits) {
      return unit *
             (weight_.dtype == DType::kFloat16 ? Float16{bits}.value() : BFloat16{bits}.value());
    };
    return {value(both), value(both >> 16)};
  }

  template <int kCount>
  __device__ __forceinline__ static void add(float* sums, const int (&unscaled)[kCount],
                                             float2 scales) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      sums[i] += static_cast<float>(unscaled[i]) * (i % 4 < 2 ? scales.x : scales.y);
  }

 private:
  __device__ int groups() const { return kSmallGroups ? weight_.layout.block_groups : 1; }
  __device__ int group_of(int span) const { return span * groups() / kChunkSpans; }

  const WeightOperand& weight_;
  int row_;
};

}  // namespace nybble::gemm
