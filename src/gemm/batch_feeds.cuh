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
  RingCursor ring = RingCursor::all_free(block.shared, block.plan.ring);
  block.for_each_patch([&](const Patch& patch) {
    WeightCursor weights(block.problem, patch.tiles, block.chunks.first, 1,
                         block.problem.m <= Shape::kTokens);
#pragma unroll 1
    for (int chunk = 0; chunk < block.chunks.count; ++chunk) {
      const RingSlot slot = ring.take_released();
      weights.copy(slot.data + Shape::kCodesOffset, slot.data + Shape::kParamsOffset, slot.full());
    }
  });
}

template <class Shape>
__device__ __forceinline__ void feed_x(const BatchBlock<Shape>& block) {
  RingCursor ring = RingCursor::all_free(block.shared, block.plan.ring);
  if (block.params.x_copy != XCopy::kGather) ptx::prefetch_tensor_map(&block.params.x_map);
  block.for_each_patch([&](const Patch& patch) {
#pragma unroll 1
    for (int chunk = 0; chunk < block.chunks.count; ++chunk) {
      const RingSlot slot = ring.take_released();
      cudaGridDependencySynchronize();
      copy_x(block.params, slot, (block.chunks.first + chunk) * kChunkSlabs, patch.tokens);
      __syncwarp();
    }
  });
}

}  // namespace nybble::gemm
