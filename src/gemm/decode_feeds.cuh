// The decode kernel's producers, which copy the weight and x into their rings.
#pragma once

#include "device/ring.cuh"
#include "gemm/decode_block.cuh"
#include "gemm/weight_cursor.cuh"
#include "gemm/x_feed.cuh"

namespace nybble::gemm {

/// Waits so long, or until the previous kernel has ended.
__device__ __forceinline__ void pause(const DecodeBlock& block, int clocks) {
  const auto start = static_cast<uint32_t>(clock());
  while (static_cast<uint32_t>(clock()) - start < clocks && !ptx::mbarrier_done(block.started(), 0))
    __nanosleep(32);
  __syncwarp();
}

/// Copies every `plan.feeders`-th chunk. It starts before the previous kernel has ended.
template <int kBits, bool kHasParams>
__device__ __forceinline__ void feed_weights(const DecodeBlock& block, int feeder) {
  const DecodePlan& plan = block.plan;
  const int stride = plan.feeders;
  WeightCursor<kBits, kHasParams, DecodePlan::kBoxTiles> weights(
      block.params, block.tiles, block.chunks.first + feeder, stride, true);
  const auto copy = [&](RingSlot slot) {
    weights.copy(slot.data, slot.data + weights.code_bytes(), slot.full());
  };

  if (plan.delay_clocks > 0) pause(block, plan.delay_clocks);

  weights.start(plan.prefetched_chunks);
  int chunk = feeder;
  const int lag = plan.slots_in_flight * RingLayout::kBarrierBytes;
#pragma unroll 1
  for (; chunk < min(plan.weights.slots, block.chunks.count); chunk += stride) {
    const RingSlot slot = ring_slot(block.shared, plan.weights, chunk);
    if (chunk >= plan.early_slots) {
      ptx::mbarrier_wait(block.started(), 0);
    } else if (chunk >= plan.slots_in_flight) {
      ptx::mbarrier_wait(slot.full() - lag, 0);
    }
    copy(slot);
  }

  RingCursor ring(block.shared, plan.weights, feeder, stride);
#pragma unroll 1
  for (; chunk < block.chunks.count; chunk += stride) copy(ring.take_released());
}

/// Keeps the memory busy if the previous kernel still runs when the ring is full.
__device__ __forceinline__ void prefetch_later_weights(const DecodeBlock& block) {
  const DecodePlan& plan = block.plan;
  if (plan.later_chunks == 0) return;
  const auto has_started = [&] { return ptx::mbarrier_done(block.started(), 0); };
  const RingSlot last = ring_slot(block.shared, plan.weights, plan.weights.slots - 1);
  while (!ptx::mbarrier_done(last.full(), 0) && !has_started()) __nanosleep(64);
  __syncwarp();
  PackedCursor<true> weights(block.params, block.tiles, block.chunks.first + plan.weights.slots, 1,
                             false);
#pragma unroll 1
  for (int left = plan.later_chunks; left > 0 && !__any_sync(~0U, has_started()); --left) {
    weights.prefetch();
    pause(block, plan.later_clocks);
  }
}

/// Copies x once the previous kernel has ended.
template <int kSlabs>
__device__ __forceinline__ void feed_x(const DecodeBlock& block) {
  const DecodePlan& plan = block.plan;
  if (block.params.x_copy != XCopy::kGather) ptx::prefetch_tensor_map(&block.params.x_map);
  RingCursor ring = RingCursor::all_free(block.shared, plan.x);
  const int first = block.chunks.first * kSlabs;
#pragma unroll 1
  for (int slab = first; slab < first + block.chunks.count * kSlabs; slab += plan.slabs.count) {
    const RingSlot slot = ring.take_released();
    // Waiting inside the loop keeps the compiler from moving the set-up to after the wait.
    ptx::wait_for_previous_kernel();
    copy_x<kSlabs>(block.params, slot, slab, {0, plan.tokens});
    __syncwarp();
    ptx::mbarrier_arrive_once(block.started(), slab == first);
    if (block.params.follows_gather) ptx::start_next_kernel();
  }
}

/// Brings what the epilogue will read into L1. From L2, it would wait behind the weights.
__device__ __forceinline__ void warm_epilogue(const DecodeBlock& block) {
  const Epilogue& epilogue = block.problem.epilogue;
  const bool is_scaled = block.problem.weight.layout.takes_bytes();
  if (!epilogue.has_operands() && !is_scaled) return;
  const int col = (block.tiles.first + min(block.lane, block.tiles.count - 1)) * kTileRows;
  const bool per_token = epilogue.residual.data != nullptr || epilogue.bias.stride != 0;
  ptx::wait_for_previous_kernel();
  uint32_t seen = 0;
  const auto touch = [&](const char* address) { seen |= __ldca(address); };
  if (is_scaled)
    epilogue.scaling.for_each_operand(min(block.lane, block.plan.tokens - 1), col, touch);
  if (block.lane < block.tiles.count) {
#pragma unroll 4
    for (int token = 0; token < (per_token ? block.plan.tokens : 1); ++token)
      epilogue.for_each_operand(token, col, touch);
  }
  // The compiler would drop loads whose values are not used.
  atomicOr(&ptx::shared_at<uint32_t>(block.sink()), seen);
}

}  // namespace nybble::gemm
