// The batch kernel's producers, one warp each.
#pragma once

#include "device/ring.cuh"
#include "gemm/batch_block.cuh"
#include "gemm/weight_cursor.cuh"
#include "gemm/x_feed.cuh"

namespace nybble::gemm {

/// Starts before the previous kernel has ended.
template <class Shape>
__device__ __forceinline__ void feed_weights(const BatchBlock<Shape>& block) {
  using Cursor = WeightCursor<Shape::kBits, !is_in_cores(Shape::kScheme), Shape::kBoxTiles>;
  RingCursor ring = RingCursor::all_free(block.shared, block.plan.ring);
  bool is_first = true;
  block.for_each_task([&](const Task& task) {
    Cursor weights(block.params, task.tiles, task.chunks.first, 1,
                   block.plan.token_ranges <= BatchPlan::kBand);
    if (is_first) weights.start(min(task.chunks.count, 2));
    is_first = false;
#pragma unroll 1
    for (int chunk = 0; chunk < task.chunks.count; ++chunk) {
      const RingSlot slot = ring.take_released();
      weights.copy(slot.data + Shape::kCodesOffset, slot.data + Shape::kParamsOffset, slot.full(),
                   block.side_for(Sharing::kWeights));
    }
#pragma unroll 1
    for (int i = 0; i < task.takes.count * Shape::kSumSlots; ++i)
      ptx::mbarrier_arrive_once(ring.take_released().full(), true);
  });
  // A block must outlast its partner's arrivals on its barriers.
#pragma unroll 1
  for (int i = 0; block.is_paired() && i < block.plan.ring.slots; ++i) ring.take_released();
}

template <class Shape>
__device__ __forceinline__ void feed_sums(const BatchBlock<Shape>& block, RingCursor& ring,
                                          int place) {
  const bool copies = ptx::elect_one();
  if (copies) {
    block.params.signals.receive(block.own(place));
    cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
  }
  __syncwarp();
#pragma unroll 1
  for (int i = 0; i < Shape::kSumSlots; ++i) {
    const RingSlot slot = ring.take_released();
    if (copies) {
      ptx::mbarrier_expect(slot.full(), Shape::kSumSlotBytes);
      ptx::cp_async_bulk(slot.data, block.handed_sums(place) + i * Shape::kSumSlotBytes,
                         Shape::kSumSlotBytes, slot.full(), ptx::l2_policy(true));
    } else if (x_arrivals(block.params) > 1) {
      ptx::mbarrier_arrive(slot.full());
    }
    __syncwarp();
  }
}

/// Copies x, and then the helpers' sums.
template <class Shape>
__device__ __forceinline__ void feed_x(const BatchBlock<Shape>& block) {
  RingCursor ring = RingCursor::all_free(block.shared, block.plan.ring);
  if (block.params.x_copy != XCopy::kGather) ptx::prefetch_tensor_map(&block.params.x_map);
  block.for_each_task([&](const Task& task) {
#pragma unroll 1
    for (int chunk = 0; chunk < task.chunks.count; ++chunk) {
      const RingSlot slot = ring.take_released();
      ptx::wait_for_previous_kernel();
      const int slab = (task.chunks.first + chunk) * Shape::kSlabs;
      const int side = block.side_for(Sharing::kX);
      side < 0 ? copy_x<Shape::kSlabs>(block.params, slot, slab, task.tokens)
               : copy_half_of_x(block.params, slot, slab, task.tokens.first, side);
      __syncwarp();
    }
#pragma unroll 1
    for (int i = 0; i < task.takes.count; ++i) feed_sums(block, ring, task.takes.first + i);
  });
}

/// Tells owners that this block's sums are written. A warp that multiplies would stall on that.
template <class Shape>
__device__ __forceinline__ void signal_owners(const BatchBlock<Shape>& block) {
  if (block.cluster >= block.plan.last_wave.helpers) return;
  SmallRingCursor<1> handover(block.shared, block.plan.handover);
  block.for_each_task([&](const Task& task) {
    if (task.gives < 0) return;
    const RingSlot slot = handover.take_full();
    if (block.lane == 0) block.params.signals.raise(block.own(task.gives));
    slot.release();
  });
}

}  // namespace nybble::gemm
