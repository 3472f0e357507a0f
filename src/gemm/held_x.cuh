#pragma once

#include "gemm/teams.h"
#include "ptx/shared.cuh"

namespace nybble::gemm {

/// A warp's chunk of x in registers, as mma.sync's B operands.
template <class Sum_, int kSlabs_, int kTokenTiles_>
class HeldX {
 public:
  using Sum = Sum_;
  static constexpr int kSlabs = kSlabs_;  ///< In a chunk.
  static constexpr int kTokenTiles = kTokenTiles_;

  /// For each eight tokens: tokens 2t and 2t + 1 of the lane's even row, then of its odd row.
  using Sums = Sum[kTokenTiles][4];

  /// The chunk is number `chunk` in the slabs.
  __device__ HeldX(const Slabs& slabs, int chunk) {
    const unsigned lane = threadIdx.x % 32;
    // Tokens that do not exist repeat the last one. Their sums are never stored.
    const int token = min(static_cast<int>(lane % 8), slabs.rows - 1);
#pragma unroll
    for (int half = 0; half < kOffsets; ++half) {
      offsets_[half] =
          ptx::pinned(slabs.offset(token, (chunk * kHalves + half) * kSlabCols / 2 + lane / 8 * 8));
    }
  }

  __device__ void load_x(ptx::SharedAddress slabs) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i) {
        const int rows_before = half / kOffsets * kTeamedTokens + i * kMmaTokens;
        ptx::ldmatrix_x4(x_[i][half],
                         slabs + offsets_[half % kOffsets] + rows_before * kSlabRowBytes);
      }
    }
  }

 protected:
  /// Two words, for eight tokens' bytes `32 * step` and on.
  __device__ const uint32_t* operand(int token_tile, int step) const {
    return &x_[token_tile][step / 2][step % 2 * 2];
  }

 private:
  static constexpr int kHalves = 2 * kSlabs;  // Of slabs. Each is one load.

  // With 16 rows in a slab, the second slab is swizzled like the first.
  static constexpr int kOffsets = kTokenTiles == 1 ? kHalves : 2;

  int offsets_[kOffsets];
  uint32_t x_[kTokenTiles][kHalves][4];
};

}  // namespace nybble::gemm
