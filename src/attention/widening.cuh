// Turns tiles of e4m3 keys or values into fp16 for wgmma, within their slots. Tiles land at the end
// of a slot, and on a second set of barriers.
#pragma once

#include "device/ring.cuh"
#include "device/slabs.h"
#include "formats/narrow.h"

namespace nybble::attn {

/// Stands between a TileFeed and the consumers' ring.
class LandingRing {
 public:
  __device__ LandingRing(ptx::SharedAddress shared, const RingLayout& ring,
                         const RingLayout& landings)
      : free_(RingCursor::all_free(shared, ring)), to_landing_(landings.barriers - ring.barriers) {}

  __device__ RingSlot take_released() {
    const RingSlot slot = free_.take_released();
    return {slot.barriers + to_landing_, slot.data};
  }

 private:
  RingCursor free_;
  int to_landing_;
};

/// Where in its slot a tile lands.
template <int kKeys, int kCols>
inline constexpr int kLandingOffset =
    (kCols / kSlabCols - ceil_div(kCols, kSlabRowBytes)) * kKeys* kSlabRowBytes;

/// One of kWarps warps, which share out the keys. Each lane arrives on the consumers' barrier.
template <int kKeys, int kCols, int kWarps>
class Widener {
  static constexpr int kSlabBytes = kKeys * kSlabRowBytes;

 public:
  __device__ Widener(ptx::SharedAddress shared, const RingLayout& ring, const RingLayout& landings,
                     int warp)
      : landed_(shared, landings),
        to_ring_(ring.barriers - landings.barriers),
        first_(warp * (kSlabBytes / kWarps)) {}

  // Whole rows are read before they are overwritten. A lane takes eight values at a time.
  __device__ __forceinline__ void widen_next() {
    constexpr int kRowLanes = kCols / 8;
    constexpr int kTurns = 8;
    constexpr int kRows = kTurns * 32 / kRowLanes;
    static_assert(kKeys / kWarps % kRows == 0);
    const RingSlot slot = landed_.take_full();
    const unsigned lane = threadIdx.x % 32;
    const auto offset = [&](int turn, unsigned byte) {
      const int row = turn * (32 / kRowLanes);
      return row / 8 * kSwizzleBytes + byte / kSlabRowBytes * kSlabBytes +
             (slab_offset(lane / kRowLanes, byte % kSlabRowBytes) ^ slab_offset(row % 8, 0));
    };
#pragma unroll 1
    for (int row = 0; row < kKeys / kWarps; row += kRows) {
      const ptx::SharedAddress rows = slot.data + first_ + row * kSlabRowBytes;
      uint2 eights[kTurns];
#pragma unroll
      for (int i = 0; i < kTurns; ++i)
        eights[i] = ptx::shared_at<uint2>(rows + kLandingOffset<kKeys, kCols> +
                                          offset(i, lane % kRowLanes * 8));
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kTurns; ++i)
        ptx::shared_at<uint4>(rows + offset(i, lane % kRowLanes * 16)) = E4M3::widen(eights[i]);
    }
    ptx::fence_async_proxy();
    ptx::mbarrier_arrive(slot.full() + to_ring_);
  }

 private:
  RingCursor landed_;
  int to_ring_;
  int first_;
};

}  // namespace nybble::attn
