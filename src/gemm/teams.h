// How the kernels on mma.sync divide a block's work. Its warps form teams, which take its chunks in
// turn. The warps of a team share a chunk of x and divide the block's tiles.
#pragma once

#include <bit>

#include "device/slabs.h"
#include "gemm/problem.h"

namespace nybble::gemm {

inline constexpr int kTeamedWarps = 8;
inline constexpr int kMaxWarpTiles = 4;
inline constexpr int kTeamedTokens = 2 * kMmaTokens;  ///< At most, in a block.

/// The rows of a slab. With two tiles of tokens there are always 16, which saves registers.
NYBBLE_HD constexpr int slab_rows(int tokens) {
  return tokens <= kMmaTokens ? tokens : kTeamedTokens;
}

struct Teams {
  int warps = 0;  ///< In each: 1, 2, 4 or 8.
  int count = 0;
  int log2_count = 0;

  static constexpr Teams of(int warps) {
    const int count = kTeamedWarps / warps;
    return {warps, count, std::countr_zero(static_cast<unsigned>(count))};
  }

  // Warps that share a scheduler are four apart. This numbering pairs a large share with a small
  // one.
  NYBBLE_HD constexpr int team_of(int warp) const { return warp & (count - 1); }
  NYBBLE_HD constexpr int place_of(int warp) const { return warp >> log2_count; }

  /// A warp's share of its block's tiles.
  NYBBLE_HD constexpr Range share(int warp, int tiles) const {
    return EvenSplit{(tiles << log2_count) / kTeamedWarps, tiles & (warps - 1)}[place_of(warp)];
  }

  /// Clocks that the busiest scheduler takes for one chunk of each team. Measured on an H100.
  constexpr int step_clocks(int tiles, int tokens) const {
    const int scheduler_tiles = share(0, tiles).count + share(4, tiles).count;
    return scheduler_tiles * (tokens <= kMmaTokens ? 144 : 184) + 190;
  }
};

}  // namespace nybble::gemm
