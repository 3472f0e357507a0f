// For 8-bit activations: a patch's part of the Scaling, which a warp brings to shared memory.
#pragma once

#include "gemm/batch_block.cuh"
#include "ptx/copy.cuh"

namespace nybble::gemm {

template <class Shape>
struct PatchScales {
  Scaling::Columns columns[Shape::kTiles * kTileRows / Epilogue::kWidth];
  float varying[Shape::kTokens];
};

template <class Shape>
__device__ __forceinline__ void feed_scales(const BatchBlock<Shape>& block) {
  const Scaling& scaling = block.problem.epilogue.scaling;
  SmallRingCursor<Shape::kCrews> ring(block.shared, block.plan.scales);
  if (block.params.staging != Staging::kNone && block.lane < 2)
    ptx::prefetch_tensor_map(&block.params.out_maps[block.lane]);
  __syncwarp();
  block.for_each_task([&](const Task& task) {
    if (task.gives >= 0) return;
    const RingSlot slot = ring.take_released();
    auto& scales = ptx::shared_at<PatchScales<Shape>>(slot.data);
    ptx::wait_for_previous_kernel();
#pragma unroll
    for (int first = 0; first < Shape::kTokens; first += 32) {
      if (!scaling.x.varies()) break;
      const int token = task.tokens.first + min(first + block.lane, task.tokens.count - 1);
      ptx::cp_async_or_zero<4>(
          slot.data + offsetof(PatchScales<Shape>, varying) + 4 * (first + block.lane),
          scaling.x.rows.template at<float>(token, 0), true);
    }
#pragma unroll 1
    for (int i = block.lane; i < std::size(scales.columns); i += 32)
      scales.columns[i] = scaling.columns(task.tiles.first * kTileRows + i * Epilogue::kWidth);
    ptx::cp_async_wait_all();
    __syncwarp();
    ptx::mbarrier_arrive_once(slot.full(), true);
  });
}

}  // namespace nybble::gemm
