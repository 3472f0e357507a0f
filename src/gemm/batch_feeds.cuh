// The batch kernel's producers, one warp each.
#pragma once

#include "device/ring.cuh"
#include "gemm/batch_block.cuh"
#include "gemm/gather.cuh"
#include "gemm/weight_cursor.cuh"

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
      weights.copy(slot.data() + Shape::kCodesOffset, slot.data() + Shape::kParamsOffset,
                   slot.full());
    }
  });
}

/// Columns past k become zeros. Tokens past m hold anything: their sums are never stored.
template <class Shape>
__device__ __forceinline__ void feed_x(const BatchBlock<Shape>& block) {
  RingCursor ring = RingCursor::all_free(block.shared, block.plan.ring);
  const CUtensorMap* map = &block.params.x_map;
  if (block.params.x_mapped) ptx::prefetch_tensor_map(map);
  block.for_each_patch([&](const Patch& patch) {
#pragma unroll 1
    for (int chunk = 0; chunk < block.chunks.count; ++chunk) {
      const int col = (block.chunks.first + chunk) * kChunkCols;
      const RingSlot slot = ring.take_released();
      cudaGridDependencySynchronize();
      if (block.params.x_mapped) {
        if (!ptx::elect_one()) continue;
        ptx::mbarrier_expect(slot.full(), 2 * Shape::kSlabBytes);
        ptx::cp_async_tensor(slot.data(), map, col, patch.tokens.first, slot.full());
        ptx::cp_async_tensor(slot.data() + Shape::kSlabBytes, map, col + kSlabCols,
                             patch.tokens.first, slot.full());
        continue;
      }

#pragma unroll 1
      for (int slab = 0; slab < 2; ++slab) {
        const ColumnGather gather(block.problem.x, col + slab * kSlabCols + 2 * block.lane);
#pragma unroll 4
        for (int token = 0; token < patch.tokens.count; ++token) {
          const int swizzled_byte = 4 * block.lane ^ token % 8 * 16;
          ptx::shared_at<uint32_t>(slot.data() + slab * Shape::kSlabBytes + token * kSlabRowBytes +
                                   swizzled_byte) = gather(patch.tokens.first + token);
        }
      }
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
      ptx::mbarrier_arrive(slot.full());
    }
  });
}

}  // namespace nybble::gemm
