// GEMM from 17 tokens up on Hopper. The weights are wgmma's A operand, decoded in registers or read
// where they lie, and x is its B operand in shared memory.
//
//   cluster   one patch of outputs after another (kPatchSizes), or two that share an operand
//   block     its patch over a run of chunks
//   warp      one or two of the patch's tiles, for all its tokens
//
// Beside the warps that multiply, one copies weights, one copies x, one signals to other blocks,
// and one fetches the scales of 8-bit products.
#pragma once

#include "gemm/batch_byte_product.cuh"
#include "gemm/batch_feeds.cuh"
#include "gemm/batch_handover.cuh"
#include "gemm/batch_staged_store.cuh"
#include "gemm/batch_store.cuh"

namespace nybble::gemm {

template <class Shape>
__device__ __forceinline__ void consume(const BatchBlock<Shape>& block, int block_warp) {
  const int warp = block_warp % Shape::kWarps;
  RingCursor ring(block.shared, block.plan.ring);
  Handover<Shape> handover(block, warp);

  // For 8-bit activations.
  const Turns<Shape::kCrews> turns(block_warp / Shape::kWarps);
  SmallRingCursor<Shape::kCrews> scales_ring(block.shared, block.plan.scales);
  bool is_mine = block_warp >= Shape::kWarps;
  unsigned staged = 0;

  block.for_each_task([&](const Task& task) NYBBLE_INLINED {
    is_mine = !is_mine;
    if (Shape::kCrews > 1 && !is_mine) {
      scales_ring.take();
#pragma unroll 1
      for (int chunk = 0; chunk < task.chunks.count; ++chunk) ring.take();
      return;
    }
    if (task.gives < 0) BatchStore<Shape>(block, task, warp).prepare();
    typename Shape::Sums sums = {};
    if constexpr (Shape::kTakesBytes) {
      multiply_bytes(block, warp, sums, ring, task.chunks.count, turns);
    } else {
      multiply(block, warp, sums, ring, task.chunks.count);
    }
    if (task.gives >= 0) return handover.give(sums, task.gives);
#pragma unroll 1
    for (int i = 0; i < task.takes.count; ++i) handover.take(sums, ring);
    if constexpr (Shape::kTakesBytes) {
      const RingSlot slot = scales_ring.take_full();
      const auto& scales = ptx::shared_at<PatchScales<Shape>>(slot.data);
      block.params.staging != Staging::kNone
          ? StagedStore<Shape>(block, task, block_warp, staged).store(sums, scales)
          : BatchStore<Shape>(block, task, warp).store(sums, scales);
      slot.release();
    } else {
      BatchStore<Shape>(block, task, warp).store(sums);
    }
  });
  if constexpr (Shape::kTakesBytes) StagedStore<Shape>::drain();
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    batch_kernel(const __grid_constant__ Params<BatchPlan> params) {
  constexpr int kWarps = Shape::kAllWarps;
  extern __shared__ __align__(1024) char batch_memory[];
  ptx::start_next_kernel();
  const BatchPlan& plan = params.plan;
  const int warp = ptx::warp_uniform(threadIdx.x / 32);
  const ptx::SharedAddress shared = ptx::shared_address(batch_memory);
  const bool is_paired = Shape::kMayPair && plan.choice.sharing != Sharing::kNone;
  if (warp < kWarps) {
    init_ring(shared, plan.ring, 1 + x_arrivals(params), (is_paired ? 2 : 1) * Shape::kWarps, warp,
              kWarps);
  } else {
    init_ring(shared, plan.handover, kWarps, 1, warp - kWarps, 4);
    init_ring(shared, plan.inboxes, 1, 1, warp - kWarps, 4);
    if constexpr (Shape::kTakesBytes)
      init_ring(shared, plan.scales, 1, Shape::kWarps, warp - kWarps, 4);
  }
  __syncthreads();
  if (is_paired) {
    cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
    cuda::ptx::barrier_cluster_wait();
  }
  if (plan.choice.split_k > 1 && !plan.inboxes_cover_ring())
    cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);

  if (warp < kWarps) {
    ptx::grow_registers<Shape::kRegisters>();
    consume(BatchBlock<Shape>(params, batch_memory), warp);
  } else {
    ptx::shrink_registers<Shape::kProducerRegisters>();
    const BatchBlock<Shape> block(params, batch_memory);
    switch (warp - kWarps) {
      case 0: return feed_weights(block);
      case 1: return feed_x(block);
      case 2: return signal_owners(block);
    }
    if constexpr (Shape::kTakesBytes) feed_scales(block);
  }
}

}  // namespace nybble::gemm
