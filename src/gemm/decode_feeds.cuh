// The decode kernel's producers, which copy the weight and x into their rings.
#pragma once

#include "device/ring.cuh"
#include "gemm/decode_block.cuh"
#include "ptx/copy.cuh"

namespace nybble::gemm {

/// Copies every `plan.feeders`-th chunk. It starts before the previous kernel has ended.
__device__ __forceinline__ void feed_weights(const DecodeBlock& block, int feeder) {
  const Layout& layout = block.problem.layout;
  const DecodePlan& plan = block.plan;
  const int stride = plan.feeders;
  const int first = block.chunks.first + feeder;
  const uint8_t* codes = block.problem.weight + layout.codes_at(first, block.tiles.first);
  const uint8_t* params = block.problem.weight + layout.params_at(first, block.tiles.first);
  const int code_bytes = ptx::warp_uniform(block.tiles.count * layout.code_bytes());
  const int param_bytes = ptx::warp_uniform(block.tiles.count * layout.param_bytes());
  const uint64_t code_step = ptx::warp_uniform(layout.codes_at(stride, 0));
  const uint64_t param_step =
      ptx::warp_uniform(layout.params_at(stride, 0) - layout.params_at(0, 0));
  const uint64_t policy = ptx::evict_first_policy();
  const auto copy = [&](RingSlot slot) {
    if (ptx::elect_one()) {
      ptx::mbarrier_expect(slot.full(), code_bytes + param_bytes);
      ptx::cp_async_bulk(slot.data(), codes, code_bytes, slot.full(), policy);
      ptx::cp_async_bulk(slot.data() + code_bytes, params, param_bytes, slot.full(), policy);
    }
    codes += code_step;
    params += param_step;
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
      ptx::cp_async_tensor(slot.data(), &block.params.x_map, col * 2 / WordMatrix::kWordBytes,
                           block.tokens.first, slot.full());
    });
    return;
  }

  for_each_slot([&](RingSlot slot, int first_col) {
#pragma unroll 1
    for (int token = 0; token < block.tokens.count; ++token) {
      const auto* row =
          static_cast<const uint16_t*>(problem.x) + (block.tokens.first + token) * problem.x_stride;
#pragma unroll 4
      for (int col = block.lane; col < plan.x_chunks * kChunkCols; col += 32) {
        ptx::shared_at<uint16_t>(slot.data() + token * plan.x_row_bytes + 2 * col) =
            first_col + col < problem.k ? __ldcg(row + first_col + col) : 0;
      }
    }
    ptx::mbarrier_arrive(slot.full());
  });
}

/// Brings what the epilogue will read into L1. From L2, it would wait behind the weights.
__device__ __forceinline__ void warm_epilogue(const DecodeBlock& block) {
  const Epilogue& epilogue = block.problem.epilogue;
  if (epilogue.bias == nullptr) return;
  cudaGridDependencySynchronize();
  const int col = (block.tiles.first + block.lane) * kTileRows;
  if (block.lane >= block.tiles.count) return;
  const uint16_t value = __ldca(static_cast<const uint16_t*>(epilogue.bias) + col);
  // The compiler would drop a load whose value is not used.
  atomicOr(&ptx::shared_at<uint32_t>(block.sink()), value);
}

}  // namespace nybble::gemm
