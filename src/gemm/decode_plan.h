// How the decode kernel (decode_kernel.cuh) divides a problem. Planning makes no CUDA call.
#pragma once

#include <optional>
#include <ostream>

#include "device/ring_layout.h"
#include "gemm/problem.h"
#include "gemm/teams.h"
#include "runtime/gpu.h"

namespace nybble::gemm {

/// A slot of x holds a chunk for each team, up to this many, so that the first ones arrive soon.
inline constexpr int kMaxXChunks = 4;

/// The most values of x that a block normalizes, with tokens rounded up to a power of two.
inline constexpr int kMaxNormedValues = 8192;

/// The choices in a plan. The numbers are 1, 2, 4 or 8.
struct DecodeChoice {
  int split_k = 1;     ///< Blocks in a cluster, which divide the chunks.
  int team_warps = 1;  ///< Warps that share a chunk and divide the block's tiles.
  bool norms = false;  ///< Whether the block holds all its x, normalized (x_norm.cuh).
};

struct DecodePlan {
  static constexpr int kBoxTiles = 1;  ///< In one copy of an unquantized weight.

  DecodeChoice choice;
  int clusters = 0;
  int tokens = 0;
  int log2_tokens = 0;  ///< Rounded up.
  Teams teams;
  int log2_split_k = 0;
  EvenSplit cluster_tiles;
  EvenSplit block_chunks;

  RingLayout x;        ///< A slot holds `slabs`.
  RingLayout weights;  ///< A slot holds one chunk of the block's tiles: codes, then params.
  RingLayout inbox;    ///< With split_k, one slot for the sums that the cluster's blocks send.
  Slabs slabs;
  int x_chunks = 0;  ///< In `slabs`.

  // How the weights' ring is filled before the previous kernel has ended.
  int feeders = 0;            ///< Warps that copy weights, taking chunks in turn.
  int delay_clocks = 0;       ///< Before the first copy.
  int early_slots = 0;        ///< Are filled. The others follow when the block has started.
  int slots_in_flight = 0;    ///< At most.
  int prefetched_chunks = 0;  ///< By each feeder, into L2, if the weight is unquantized.

  // What is then brought into L2, for as long as the previous kernel runs.
  int later_chunks = 0;
  int later_clocks = 0;  ///< For each.

  float cost = 0;  ///< Roughly microseconds. Good for comparing plans and no more.

  int token_tiles() const { return ceil_div(tokens, kMmaTokens); }
  static int x_sharers() { return 1; }  ///< As in BatchPlan.
  int shared_bytes() const { return inbox.end(); }
  void print(std::ostream& stream) const;
};

/// Works out a choice, if it suits the problem and fits half of an SM.
std::optional<DecodePlan> make_decode_plan(DecodeChoice choice, const Layout& layout, int64_t m,
                                           const GpuInfo& gpu);

}  // namespace nybble::gemm
