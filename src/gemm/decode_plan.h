// How the decode kernel (decode_kernel.cuh) divides a problem. Planning makes no CUDA call.
#pragma once

#include <optional>
#include <ostream>

#include "device/ring_layout.h"
#include "gemm/problem.h"
#include "runtime/gpu.h"

namespace nybble::gemm {

inline constexpr int kDecodeTokens = 16;  ///< At most.
inline constexpr int kDecodeWarps = 8;    ///< That multiply.
inline constexpr int kMaxWarpTiles = 4;
inline constexpr int kMmaTokens = 8;

/// A tensor copy moves rows of up to 2 KB, so a slot of x holds at most this many chunks.
inline constexpr int kMaxXChunks = 4;
inline constexpr int kXWordBytes = 8;

/// One tile by eight tokens of fp32 sums.
inline constexpr int kFragmentBytes = kTileRows * kMmaTokens * 4;

/// The free choices in a plan. Both are 1, 2, 4 or 8.
struct DecodeChoice {
  int split_k = 1;     ///< Blocks in a cluster, which divide the chunks.
  int team_warps = 1;  ///< Warps that share a chunk and divide the block's tiles.
};

struct DecodePlan {
  DecodeChoice choice;
  int clusters = 0;
  int tokens = 0;
  int teams = 0;
  int log2_teams = 0;
  int log2_split_k = 0;
  EvenSplit cluster_tiles;
  EvenSplit block_chunks;

  // Shared memory, after a few words of the block's own.
  RingLayout x;        ///< A slot holds `x_chunks` chunks of every token.
  RingLayout weights;  ///< A slot holds one chunk of the block's tiles: codes, then params.
  RingLayout inbox;    ///< With split_k, one slot for the sums that the cluster's blocks send.
  int x_chunks = 0;
  int x_row_bytes = 0;

  // How the weights' ring is filled before the previous kernel has ended.
  int feeders = 0;          ///< Warps that copy weights, taking chunks in turn.
  int delay_clocks = 0;     ///< Before the first copy.
  int slots_in_flight = 0;  ///< At most.

  float cost = 0;  ///< Roughly microseconds. Good for comparing plans and no more.

  int token_tiles() const { return ceil_div(tokens, kMmaTokens); }
  int shared_bytes() const { return inbox.end(); }
  void print(std::ostream& stream) const;
};

/// Works out a choice, if it suits the problem and fits half of an SM.
std::optional<DecodePlan> make_decode_plan(DecodeChoice choice, const Layout& layout, int64_t m,
                                           const GpuInfo& gpu);

}  // namespace nybble::gemm
