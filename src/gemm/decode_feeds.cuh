// The decode kernel's producers, which copy the weight and x into their rings.
#pragma once

#include "device/ring.cuh"
#include "gemm/decode_block.cuh"
#include "gemm/gather.cuh"
#include "gemm/weight_cursor.cuh"

namespace nybble::gemm {

/// Copies every `plan.feeders`-th chunk. It starts before the previous kernel has ended.
__device__ __forceinline__ void feed_weights(const DecodeBlock& block, int feeder) {
  const DecodePlan& plan = block.plan;
  const int stride = plan.feeders;
  WeightCursor weights(block.problem, block.tiles, block.chunks.first + feeder, stride, true);
  const auto copy = [&](RingSlot slot) {
    weights.copy(slot.data(), slot.data() + weights.code_bytes(), slot.full());
  };

  if (plan.delay_clocks > 0) {
    const auto start = static_cast<uint32_t>(clock());
    while (static_cast<uint32_t>(clock()) - start < plan.delay_clocks &&
           !ptx::mbarrier_done(block.started(), 0)) {
      __nanosleep(32);
    }
    __syncwarp();
  }

  int chunk = feeder;
  const int lag = plan.slots_in_flight * plan.weights.slot_bytes;
#pragma unroll 1
  for (; chunk < min(plan.weights.slots, block.chunks.count); chunk += stride) {
    const RingSlot slot = ring_slot(block.shared, plan.weights, chunk);
    if (chunk >= plan.slots_in_flight) ptx::mbarrier_wait(slot.full() - lag, 0);
    copy(slot);
  }

  RingCursor ring(block.shared, plan.weights, feeder, stride);
#pragma unroll 1
  for (; chunk < block.chunks.count; chunk += stride) copy(ring.take_released());
}

/// Copies x once the previous kernel has ended. Columns past k become zeros.
__device__ __forceinline__ void feed_x(const DecodeBlock& block) {
  const DecodePlan& plan = block.plan;
  const Problem& problem = block.problem;
  const auto for_each_slot = [&](const auto& fill) {
    RingCursor ring(block.shared, plan.x);
    const int end = (block.chunks.first + block.chunks.count) * kChunkCols;
    int col = block.chunks.first * kChunkCols;
#pragma unroll 1
    for (int index = 0; index < plan.x.slots && col < end;
         ++index, col += plan.x_chunks * kChunkCols) {
      // Waiting inside the loop keeps the compiler from moving the set-up to after the wait.
      cudaGridDependencySynchronize();
      fill(ring_slot(block.shared, plan.x, index), col);
      if (index == 0 && ptx::elect_one()) ptx::mbarrier_arrive(block.started());
    }
#pragma unroll 1
    for (; col < end; col += plan.x_chunks * kChunkCols) fill(ring.take_released(), col);
  };

  if (block.params.x_mapped) {
    ptx::prefetch_tensor_map(&block.params.x_map);
    for_each_slot([&](RingSlot slot, int col) {
      if (!ptx::elect_one()) return;
      ptx::mbarrier_expect(slot.full(), plan.tokens * plan.x_row_bytes);
      ptx::cp_async_tensor(slot.data(), &block.params.x_map, col * 2 / kXWordBytes, 0, slot.full());
    });
    return;
  }

  for_each_slot([&](RingSlot slot, int first_col) {
#pragma unroll 1
    for (int col = 2 * block.lane; col < plan.x_chunks * kChunkCols; col += 2 * 32) {
      const ColumnGather gather(problem.x, first_col + col);
#pragma unroll 1
      for (int token = 0; token < plan.tokens; ++token) {
        ptx::shared_at<uint32_t>(slot.data() + token * plan.x_row_bytes + 2 * col) = gather(token);
      }
    }
    ptx::mbarrier_arrive(slot.full());
  });
}

/// Brings what the epilogue will read into L1. From L2, it would wait behind the weights.
__device__ __forceinline__ void warm_epilogue(const DecodeBlock& block) {
  const Epilogue& epilogue = block.problem.epilogue;
  if (epilogue.bias.data == nullptr && epilogue.residual.data == nullptr) return;
  const int col = (block.tiles.first + block.lane) * kTileRows;
  const bool per_token = epilogue.residual.data != nullptr || epilogue.bias.stride != 0;
  cudaGridDependencySynchronize();
  if (block.lane >= block.tiles.count) return;
  uint32_t seen = 0;
#pragma unroll 4
  for (int token = 0; token < (per_token ? block.plan.tokens : 1); ++token) {
    epilogue.for_each_operand(token, col,
                              [&](const uint16_t* address) { seen |= __ldca(address); });
  }
  // The compiler would drop loads whose values are not used.
  atomicOr(&ptx::shared_at<uint32_t>(block.sink()), seen);
}

}  // namespace nybble::gemm
