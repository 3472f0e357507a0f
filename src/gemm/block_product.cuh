// One warp's product of a block of weights (16 rows by a chunk) with a chunk of x, on mma.sync.
#pragma once

#include "formats/decode.cuh"
#include "gemm/dense_tile.cuh"
#include "gemm/teams.h"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"
#include "runtime/dispatch.h"

namespace nybble::gemm {

/// A warp's chunk of x in registers, as mma.sync's B operands.
template <class T, int kTokenTiles_>
class HeldX {
 public:
  using Number = T;
  static constexpr int kTokenTiles = kTokenTiles_;

  /// For each eight tokens: tokens 2t and 2t + 1 of the lane's even row, then of its odd row.
  using Sums = float[kTokenTiles][4];

  /// The chunk is number `chunk` in the slabs.
  __device__ HeldX(const Slabs& slabs, int chunk) {
    const unsigned lane = threadIdx.x % 32;
    // Tokens that do not exist repeat the last one. Their sums are never stored.
    const int token = min(static_cast<int>(lane % 8), slabs.rows - 1);
#pragma unroll
    for (int span = 0; span < kOffsets; ++span) {
      offsets_[span] =
          ptx::pinned(slabs.offset(token, chunk * kChunkCols + span * kSpanCols + lane / 8 * 8));
    }
  }

  __device__ void load_x(ptx::SharedAddress slabs) {
#pragma unroll
    for (int span = 0; span < kChunkSpans; ++span) {
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i) {
        const int rows_before = span / kOffsets * kTeamedTokens + i * kMmaTokens;
        ptx::ldmatrix_x4(x_[i][span],
                         slabs + offsets_[span % kOffsets] + rows_before * kSlabRowBytes);
      }
    }
  }

  /// Adds the product with the weights' columns `16 * step` and on.
  __device__ void multiply(Sums& sums, const uint32_t (&a)[4], int step) const {
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      const uint32_t* b = &x_[i][step / 2][step % 2 * 2];
      ptx::mma_m16n8k16<T>(sums[i], a, b[0], b[1]);
    }
  }

 private:
  // With 16 rows in a slab, the second slab is swizzled like the first.
  static constexpr int kOffsets = kTokenTiles == 1 ? kChunkSpans : 2;

  int offsets_[kOffsets];
  uint32_t x_[kTokenTiles][kChunkSpans][4];
};

/// For an unquantized weight.
template <class T, int kTokenTiles>
class DenseProduct : public HeldX<T, kTokenTiles> {
 public:
  using typename HeldX<T, kTokenTiles>::Sums;
  static constexpr int kBits = 16;
  static constexpr int kCodeBytes = block_code_bytes(kBits);
  static constexpr float kEvenFactor = 1;
  static constexpr float kOddFactor = 1;

  __device__ DenseProduct(const Slabs& slabs, int chunk, bool /*has_zeros*/)
      : HeldX<T, kTokenTiles>(slabs, chunk) {}

  __device__ void accumulate(Sums& sums, ptx::SharedAddress values,
                             ptx::SharedAddress /*params*/) const {
#pragma unroll
    for (int step = 0; step < 2 * kChunkSpans; ++step) {
      uint32_t a[4];
      tile_.load(a, values, step);
      this->multiply(sums, a, step);
    }
  }

 private:
  DenseTile<1> tile_;
};

/// For a packed one.
template <class T, int kBits_, int kGroups, int kTokenTiles_>
class BlockProduct : public HeldX<T, kTokenTiles_> {
  using Decoder = PairDecoder<T, kBits_>;

 public:
  using typename HeldX<T, kTokenTiles_>::Sums;
  static constexpr int kBits = kBits_;
  static constexpr int kCodeBytes = block_code_bytes(kBits);
  static constexpr float kEvenFactor = Decoder::kEvenFactor;
  static constexpr float kOddFactor = Decoder::kOddFactor;

  __device__ BlockProduct(const Slabs& slabs, int chunk, bool has_zeros)
      : HeldX<T, kTokenTiles_>(slabs, chunk),
        code_offset_(ptx::pinned(threadIdx.x % 32 * 16)),
        row_(ptx::pinned(threadIdx.x % 32 / kPairLanes * 2)),
        has_zeros_(has_zeros) {}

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
        uint32_t a[4];
        lane_codes.decode(a, step, decoder);
        this->multiply(unscaled, a, step);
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
    for (int i = 0; i < kTokenTiles_; ++i) {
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
};

/// Calls `function.operator()<Product>()` with the BlockProduct for a packed weight and so many
/// tokens.
template <class T, class Function>
void dispatch_product(const Layout& layout, int tokens, const Function& function) {
  dispatch<4, 8>(layout.bits, [&](auto bits) {
    dispatch<1, 2, 4>(layout.block_groups, [&](auto groups) {
      dispatch<1, 2>(ceil_div(tokens, kMmaTokens), [&](auto token_tiles) {
        function.template operator()<BlockProduct<T, decltype(bits)::value, decltype(groups)::value,
                                                  decltype(token_tiles)::value>>();
      });
    });
  });
}

}  // namespace nybble::gemm
