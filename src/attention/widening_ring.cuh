// Turns tiles of e4m3 keys or values into fp16 for wgmma, within their slots. Used by a whole warp.
#pragma once

#include "device/ring.cuh"
#include "device/slabs.h"
#include "formats/narrow.h"

namespace nybble::attn {

/// Stands between a TileFeed and the consumers' ring. Tiles land at the end of a slot and on the
/// barriers of `landings`. With a slot to spare, one is widened while the next is on its way.
template <int kKeys, int kCols>
class WideningRing {
  static constexpr int kSlabBytes = kKeys * kSlabRowBytes;

 public:
  static constexpr int kNarrowSlabs = ceil_div(kCols, kSlabRowBytes);
  static constexpr int kOffset = (kCols / kSlabCols - kNarrowSlabs) * kSlabBytes;

  __device__ WideningRing(ptx::SharedAddress shared, const RingLayout& ring,
                          const RingLayout& landings)
      : free_(RingCursor::all_free(shared, ring)),
        landed_(shared, landings),
        to_landing_(landings.barriers - ring.barriers),
        lead_(ring.slots - 2) {}

  __device__ __forceinline__ RingSlot take_released() {
    widen_all_but(lead_);
    ++pending_;
    const RingSlot slot = free_.take_released();
    return {slot.barriers + to_landing_, slot.data};
  }

  __device__ __forceinline__ void widen_all_but(int count) {
#pragma unroll 1
    for (; pending_ > count; --pending_) {
      const RingSlot slot = landed_.take_full();
      widen(slot.data);
      ptx::fence_async_proxy();
      ptx::mbarrier_arrive(slot.full() - to_landing_);
    }
  }

 private:
  // Whole rows are read before they are overwritten. A lane takes eight values at a time.
  __device__ __forceinline__ static void widen(ptx::SharedAddress tile) {
    constexpr int kRowLanes = kCols / 8;
    constexpr int kTurns = 8;
    constexpr int kRows = kTurns * 32 / kRowLanes;
    const unsigned lane = threadIdx.x % 32;
    const auto offset = [&](int turn, unsigned byte) {
      return byte / kSlabRowBytes * kSlabBytes +
             slab_offset((32 * turn + lane) / kRowLanes, byte % kSlabRowBytes);
    };
#pragma unroll 1
    for (int row = 0; row < kKeys; row += kRows, tile += kRows * kSlabRowBytes) {
      uint2 eights[kTurns];
#pragma unroll
      for (int i = 0; i < kTurns; ++i)
        eights[i] = ptx::shared_at<uint2>(tile + kOffset + offset(i, lane % kRowLanes * 8));
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kTurns; ++i)
        ptx::shared_at<uint4>(tile + offset(i, lane % kRowLanes * 16)) = E4M3::widen(eights[i]);
    }
  }

  RingCursor free_;
  RingCursor landed_;
  int to_landing_;
  int lead_;
  int pending_ = 0;
};

}  // namespace nybble::attn
