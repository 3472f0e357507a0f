// A ring of shared-memory slots that producer warps fill with asynchronous copies and consumer
// warps read. Every function here is called by a whole warp.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "device/ring_layout.h"
#include "ptx/shared.cuh"
#include "ptx/sync.cuh"

namespace nybble {

struct RingSlot {
  ptx::SharedAddress barriers = 0;
  ptx::SharedAddress data = 0;

  __device__ ptx::SharedAddress full() const { return barriers; }
  __device__ ptx::SharedAddress empty() const { return barriers + sizeof(uint64_t); }

  /// Tells the producer that this warp has read the slot.
  __device__ void release(bool wanted = true) const {
    __syncwarp();
    ptx::mbarrier_arrive_once(empty(), wanted);
  }
};

__device__ inline RingSlot ring_slot(ptx::SharedAddress shared, const RingLayout& ring, int index) {
  return {shared + ring.barriers + index * RingLayout::kBarrierBytes,
          shared + ring.data + index * ring.slot_bytes};
}

/// Sets up a ring's barriers, `warps` warps sharing the work. A block-wide barrier must follow.
__device__ inline void init_ring(ptx::SharedAddress shared, const RingLayout& ring,
                                 int producer_threads, int consumer_warps, int warp, int warps) {
  if (!ptx::elect_one()) return;
#pragma unroll 1
  for (int index = warp; index < ring.slots; index += warps) {
    const RingSlot slot = ring_slot(shared, ring, index);
    ptx::mbarrier_init(slot.full(), producer_threads);
    ptx::mbarrier_init(slot.empty(), consumer_warps);
  }
#if __CUDA_ARCH__ == 900
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
#endif
}

/// Walks around a ring, over the slots `first`, `first + stride` and so on. If it goes around more
/// than once, `stride` must divide the number of slots.
class RingCursor {
 public:
  __device__ RingCursor(ptx::SharedAddress shared, const RingLayout& ring, int first = 0,
                        int stride = 1)
      : begin_{ptx::warp_uniform(ring_slot(shared, ring, first).barriers),
               ptx::warp_uniform(ring_slot(shared, ring, first).data)},
        end_(ptx::warp_uniform(shared + ring.end())),
        barrier_step_(stride * RingLayout::kBarrierBytes),
        data_step_(ptx::warp_uniform(stride * ring.slot_bytes)),
        next_(begin_) {}

  /// For a producer that makes no difference between a slot's first fill and later ones.
  __device__ static RingCursor all_free(ptx::SharedAddress shared, const RingLayout& ring) {
    RingCursor cursor(shared, ring);
    cursor.phase_ = 1;  // A fresh barrier counts as having just ended an odd phase.
    return cursor;
  }

  /// Waits until the next slot's copies have landed.
  __device__ RingSlot take_full() {
    ptx::mbarrier_wait(next_.full(), phase_);
    return take();
  }

  /// Waits until the consumers have released the next slot.
  __device__ RingSlot take_released() {
    ptx::mbarrier_wait(next_.empty(), phase_);
    return take();
  }

  /// The next slot, for a caller that knows by other means that it may use it.
  __device__ RingSlot take() {
    const RingSlot slot = next_;
    next_ = {slot.barriers + barrier_step_, slot.data + data_step_};
    if (next_.data >= end_) {
      next_ = begin_;
      phase_ ^= 1;
    }
    return slot;
  }

 private:
  RingSlot begin_;
  ptx::SharedAddress end_;
  int barrier_step_;
  int data_step_;
  RingSlot next_;
  uint32_t phase_ = 0;
};

/// The same in one register, for a ring of `kSlots` that is seldom used.
template <unsigned kSlots>
class SmallRingCursor {
 public:
  __device__ SmallRingCursor(ptx::SharedAddress shared, const RingLayout& ring)
      : shared_(shared), ring_(ring) {}

  __device__ RingSlot take_full() {
    ptx::mbarrier_wait(next().full(), turn_ / kSlots % 2);
    return take();
  }

  /// All slots start free.
  __device__ RingSlot take_released() {
    ptx::mbarrier_wait(next().empty(), ~turn_ / kSlots % 2);
    return take();
  }

  __device__ RingSlot take() { return ring_slot(shared_, ring_, turn_++ % kSlots); }

 private:
  __device__ RingSlot next() const { return ring_slot(shared_, ring_, turn_ % kSlots); }

  ptx::SharedAddress shared_;
  const RingLayout& ring_;
  unsigned turn_ = 0;
};

}  // namespace nybble
