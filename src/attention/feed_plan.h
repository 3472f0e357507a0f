// What the producers of the decode and MLA kernels go by.
#pragma once

#include "attention/shares.h"
#include "device/ring_layout.h"
#include "device/slabs.h"

namespace nybble::attn {

inline constexpr int kWarpRows = 16;

/// Each slot of the pieces' ring has a Notice, in the barriers' area.
inline constexpr int kFirstNotice = 512;
inline constexpr int kNoticeBytes = 128;
inline constexpr int kMaxPieceSlots = (kBarrierAreaBytes - kFirstNotice) / kNoticeBytes;

struct FeedPlan {
  Shares shares;
  RingLayout tiles;          ///< A slot holds a tile of keys, then its values.
  RingLayout pieces;         ///< A slot holds a piece's queries.
  int v_offset = 0;          ///< Within a slot.
  int prefetched_tiles = 0;  ///< Into L2, while the previous kernel runs.
  bool reads_once = false;   ///< Whether no two blocks read the same keys.
  int shared_bytes = 0;
};

}  // namespace nybble::attn
