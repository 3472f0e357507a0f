// One warp's product of a block of weights (16 rows by a chunk) with a chunk of x, on mma.sync.
#pragma once

#include "formats/decode.cuh"
#include "gemm/decode_plan.h"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace nybble::gemm {

template <class T, int kBits_, int kGroups, int kTokenTiles_>
class BlockProduct {
 public:
  using Number = T;
  using Decoder = PairDecoder<T, kBits_>;
  static constexpr int kBits = kBits_;
  static constexpr int kTokenTiles = kTokenTiles_;

  /// For each eight tokens: tokens 2t and 2t + 1 of the lane's even row, then of its odd row.
  using Sums = float[kTokenTiles][4];

  /// The warp's chunk of x starts `x_start` bytes into each row of a slot.
  __device__ BlockProduct(unsigned lane, int tokens, int x_start, int x_row_bytes, bool has_zeros)
      : code_offset_(ptx::pinned(16 * lane)),
        row_(ptx::pinned(lane / kPairLanes * 2)),
        has_zeros_(has_zeros) {
    // Tokens that do not exist repeat the last one. Their sums are never stored.
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      x_offsets_[i] = ptx::pinned(
          x_start + min(i * kMmaTokens + static_cast<int>(lane % 8), tokens - 1) * x_row_bytes +
          lane / 8 * 16);
    }
  }

  /// Takes a chunk of x into registers.
  __device__ void load_x(ptx::SharedAddress chunk) {
#pragma unroll
    for (int span = 0; span < kChunkSpans; ++span) {
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i) {
        ptx::ldmatrix_x4(x_[i][span], chunk + x_offsets_[i] + span * kSpanCols * sizeof(T));
      }
    }
  }

  __device__ void accumulate(Sums& sums, ptx::SharedAddress codes,
                             ptx::SharedAddress params) const {
    LaneCodes<kBits> lane_codes;
    lane_codes.load(codes + code_offset_);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const ptx::SharedAddress zeros = params + Layout::zero_offset(kGroups, group, row_);
      const Decoder decoder(LaneCodes<kBits>::zeros(has_zeros_, zeros));
      Sums unscaled = {};
      constexpr int kSteps = 2 * kChunkSpans / kGroups;
#pragma unroll
      for (int step = group * kSteps; step < (group + 1) * kSteps; ++step) {
        const int span = step / 2;
        const int half = step % 2;
        uint32_t a[4];
        lane_codes.decode(a, step, decoder);
#pragma unroll
        for (int i = 0; i < kTokenTiles; ++i) {
          ptx::mma_m16n8k16<T>(unscaled[i], a, x_[i][span][2 * half], x_[i][span][2 * half + 1]);
        }
      }
      add_scaled(sums, unscaled,
                 ptx::shared_at<uint32_t>(params + Layout::scale_offset(group, row_)));
    }
  }

 private:
  __device__ static void add_scaled(Sums& sums, const Sums& unscaled, uint32_t scales) {
    const float even_scale = T{static_cast<uint16_t>(scales)}.value();
    const float odd_scale = T{static_cast<uint16_t>(scales >> 16)}.value();
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        sums[i][j] += even_scale * unscaled[i][j];
        sums[i][2 + j] += odd_scale * Decoder::odd_sum(unscaled[i][j], unscaled[i][2 + j]);
      }
    }
  }

  int code_offset_;
  int row_;
  bool has_zeros_;
  int x_offsets_[kTokenTiles];
  uint32_t x_[kTokenTiles][kChunkSpans][4];
};

}  // namespace nybble::gemm
