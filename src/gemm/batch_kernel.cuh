// Weight-only GEMM from 17 tokens up on Hopper. The weights are wgmma's A operand, dequantized in
// registers, and x is its B operand in shared memory.
//
//   cluster   one patch of outputs after another: 128 or 256 channels by up to 128 tokens
//   block     the cluster's patch over a run of chunks
//   warp      one or two of the patch's tiles, for all its tokens
//
// Two warpgroups multiply. Of a third, one warp copies weights and one copies x.
#pragma once

#include "gemm/batch_feeds.cuh"
#include "gemm/batch_store.cuh"
#include "ptx/wgmma.cuh"

namespace nybble::gemm {

inline constexpr int kBatchThreads = 32 * (kBatchWarps + 4);

/// Multiplies chunks as they arrive. While the tensor cores work on one span, it decodes the next.
template <class Shape>
class PatchProduct {
  using T = typename Shape::Number;
  using Codes = LaneCodes<Shape::kBits>;
  using Decoder = ScalingDecoder<T, Shape::kBits>;
  static constexpr int kWarpTiles = Shape::kWarpTiles;
  static constexpr int kCodeBytes = block_code_bytes(Shape::kBits);

 public:
  __device__ PatchProduct(const BatchBlock<Shape>& block, int warp)
      : ring_(block.shared, block.plan.ring),
        layout_(block.problem.layout),
        param_bytes_(ptx::warp_uniform(layout_.param_bytes())) {
    const int row = block.lane / kPairLanes * 2;
    const int params = Shape::kParamsOffset + warp * kWarpTiles * param_bytes_;
    codes_ = ptx::pinned(Shape::kCodesOffset + warp * kWarpTiles * kCodeBytes + 16 * block.lane);
    scales_ = ptx::pinned(params + Layout::scale_offset(0, row));
    zeros_ = ptx::pinned(params + Layout::zero_offset(layout_.block_groups, 0, row));
  }

  __device__ __forceinline__ void accumulate(typename Shape::Sums& sums, int chunks) {
    uint32_t a[2][2][kWarpTiles][4];  // Two spans, of two steps each.
    RingSlot previous;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const RingSlot slot = ring_.take_full();
      const uint64_t x = ptx::swizzled_rows(slot.data);
      Codes codes[kWarpTiles];
      Decoder decoders[kWarpTiles];
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile)
        codes[tile].load(slot.data + codes_ + tile * kCodeBytes);

#pragma unroll
      for (int span = 0; span < kChunkSpans; ++span) {
        auto& operands = a[span % 2];
#pragma unroll
        for (int tile = 0; tile < kWarpTiles; ++tile) {
          if (span == 0 || Shape::kSmallGroups) decoders[tile] = decoder(slot, tile, span);
          codes[tile].decode(operands[0][tile], 2 * span, decoders[tile]);
          codes[tile].decode(operands[1][tile], 2 * span + 1, decoders[tile]);
          for (auto& step : operands) ptx::wgmma_hold(step[tile]);
        }
        ptx::wgmma_fence();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int byte = span / 2 * Shape::kSlabBytes + span % 2 * 64 + half * 32;
#pragma unroll
          for (int tile = 0; tile < kWarpTiles; ++tile)
            ptx::wgmma<T>(sums[tile], operands[half][tile], x + byte / 16);
        }
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        if (span == 0) previous.release(chunk > 0);
      }
      previous = slot;
    }
    ptx::wgmma_wait<0>();
    previous.release();
#pragma unroll
    for (auto& tile_sums : sums) ptx::wgmma_hold(tile_sums);
  }

 private:
  __device__ Decoder decoder(RingSlot slot, int tile, int span) const {
    const int rows_before = span * layout_.block_groups / kChunkSpans * kTileRows;
    const ptx::SharedAddress params = slot.data + tile * param_bytes_;
    return {Codes::zeros(layout_.has_zeros, params + zeros_ + rows_before),
            ptx::shared_at<uint32_t>(params + scales_ + rows_before * kScaleBytes)};
  }

  RingCursor ring_;
  const Layout& layout_;
  int param_bytes_;

  // This lane's first ones, within a slot's data.
  int codes_;
  int scales_;
  int zeros_;
};

template <class Shape>
__device__ __forceinline__ void consume(const BatchBlock<Shape>& block, int warp) {
  PatchProduct<Shape> product(block, warp);
  block.for_each_patch([&](const Patch& patch) {
    const BatchStore<Shape> store(block, patch, warp);
    store.prefetch();
    typename Shape::Sums sums = {};
#pragma unroll
    for (auto& tile_sums : sums) ptx::wgmma_hold(tile_sums);
    product.accumulate(sums, block.chunks.count);
    store.store(sums);
  });
}

template <class Shape>
__global__ void __launch_bounds__(kBatchThreads, 1)
    batch_kernel(const __grid_constant__ Params<BatchPlan> params) {
  extern __shared__ __align__(1024) char batch_memory[];
  cudaTriggerProgrammaticLaunchCompletion();
  const int warp = ptx::warp_uniform(threadIdx.x / 32);
  init_ring(ptx::shared_address(batch_memory), params.plan.ring, 1 + x_arrivals(params),
            kBatchWarps, warp, kBatchThreads / 32);
  init_ring(ptx::shared_address(batch_memory), params.plan.inboxes, 1, 1,
            kBatchThreads / 32 - 1 - warp, kBatchThreads / 32);
  __syncthreads();

  if (warp < kBatchWarps) {
    ptx::grow_registers<232>();
    consume(BatchBlock<Shape>(params, batch_memory), warp);
  } else {
    ptx::shrink_registers<40>();
    const BatchBlock<Shape> block(params, batch_memory);
    if (warp == kBatchWarps) feed_weights(block);
    if (warp == kBatchWarps + 1) feed_x(block);
  }
}

}  // namespace nybble::gemm
