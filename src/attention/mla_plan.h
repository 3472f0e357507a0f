// How the MLA kernel (mla_kernel.cuh) lays out a block. Planning makes no CUDA call.
#pragma once

#include "attention/feed_plan.h"

namespace nybble::attn {

struct MlaPlan : FeedPlan {
  static constexpr int kRows = 64;
  static constexpr int kKeys = 64;
  /// So that the scores can start before all of a tile is there.
  static constexpr int kTileSlots = 3;
  static constexpr int kSlabs = kMlaKeySize / kSlabCols;

  /// A slot for each tile in `tiles`. It holds each row's RowTotals, then the factors for its
  /// earlier sums.
  RingLayout weights;

  /// Has slots, without data, if blocks come in pairs that take the same tiles for different heads.
  RingLayout peers;

  RingLayout landings;  ///< For e4m3: the slots of `tiles`, with other barriers.

  static bool suits(const Problem& problem, const GpuInfo& gpu);
  static MlaPlan of(const Problem& problem, const GpuInfo& gpu, bool may_split);
};

}  // namespace nybble::attn
