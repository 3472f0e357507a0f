// GEMM for up to 16 tokens on Hopper, with the weights as mma.sync's A operand.
//
//   cluster   a run of tiles (output channels), over all of k
//   block     the cluster's tiles over a run of chunks
//   team      the block's tiles over every `teams`-th chunk
//   warp      up to four of the team's tiles, whose sums stay in its registers
//
// Eight warps multiply and four bring them their data. A block uses half an SM, so that the
// next kernel's block can fill its ring of weights beside it.
#pragma once

#include <cuda/ptx>

#include "device/constants.cuh"
#include "gemm/block_product.cuh"
#include "gemm/decode_feeds.cuh"
#include "gemm/decode_reduce.cuh"
#include "gemm/x_norm.cuh"

namespace nybble::gemm {

// The roles of the warps after those that multiply. The weights' feeders are the first two.
inline constexpr int kXWarp = kTeamedWarps + 2;
inline constexpr int kSpareWarp = kTeamedWarps + 3;
inline constexpr int kDecodeThreads = 32 * (kTeamedWarps + 4);

template <class Product>
inline constexpr bool kMayNorm =
    Product::kTokenTiles == 1 && !std::is_same_v<typename Product::Number, AnyFormat>;

template <class Product, int kTiles>
__device__ __forceinline__ void multiply(const DecodeBlock& block, int team, int first_tile) {
  constexpr int kCodeBytes = Product::kCodeBytes;
  const DecodePlan& plan = block.plan;
  const Layout& layout = block.problem.weight.layout;
  const int param_bytes = ptx::warp_uniform(layout.param_bytes());
  const int first_codes = first_tile * kCodeBytes;
  const int first_params = block.tiles.count * kCodeBytes + first_tile * param_bytes;
  RingCursor x_ring(block.shared, plan.x, team / kMaxXChunks,
                    ceil_div(plan.teams.count, kMaxXChunks));
  RingCursor weight_ring(block.shared, plan.weights, team, plan.teams.count);
  Product product(plan.slabs, team % kMaxXChunks, block.problem.weight);
  const bool is_held = kMayNorm<Product> && plan.choice.norms;
  typename Product::Sums sums[kTiles > 0 ? kTiles : 1] = {};

#pragma unroll 1
  for (int chunk = team; chunk < block.chunks.count; chunk += plan.teams.count) {
    const RingSlot x = is_held ? x_ring.take() : x_ring.take_full();
    product.load_x(x.data);
    x.release(!is_held);
    const RingSlot weights = weight_ring.take_full();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      product.accumulate(sums[tile], weights.data + first_codes + tile * kCodeBytes,
                         weights.data + first_params + tile * param_bytes);
    }
    weights.release();
  }

  // No copy to this team's slots is left, and only this warp reads these tiles' codes.
  const RingSlot first_slot = ring_slot(block.shared, plan.weights, team);
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    TeamSums<Product>::put(first_slot.data + first_codes + tile * kCodeBytes, sums[tile]);
  }
}

template <class Product>
__device__ __forceinline__ void consume(const DecodeBlock& block, int warp) {
  const DecodePlan& plan = block.plan;
  const int team = plan.teams.team_of(warp);
  const Range tiles = plan.teams.share(warp, block.tiles.count);
  if (plan.choice.split_k > 1) cuda::ptx::barrier_cluster_wait();
  if constexpr (kMayNorm<Product>) {
    if (plan.choice.norms) fill_with_normed_x<typename Product::Number>(block);
  }
  switch (tiles.count) {
    case 0: multiply<Product, 0>(block, team, tiles.first); break;
    case 1: multiply<Product, 1>(block, team, tiles.first); break;
    case 2: multiply<Product, 2>(block, team, tiles.first); break;
    case 3: multiply<Product, 3>(block, team, tiles.first); break;
    default: multiply<Product, kMaxWarpTiles>(block, team, tiles.first);
  }
  reduce_and_store<Product>(block, warp);
}

template <class Product>
__global__ void __launch_bounds__(kDecodeThreads, 2)
    decode_kernel(const __grid_constant__ Params<DecodePlan> params) {
  extern __shared__ __align__(1024) char shared[];
  const DecodeBlock block(params, shared);
  const DecodePlan& plan = params.plan;
  const int warp = ptx::warp_uniform(threadIdx.x / 32);

  // An SM has room for one gather beside two blocks. The next one must not start until this one has
  // ended, or its blocks would crowd onto the first SMs to come free.
  if (!params.follows_gather) ptx::start_next_kernel();

  // A block without tiles keeps its place, or two blocks of a later kernel could share its SM.
  if (block.tiles.count == 0) return ptx::stay_idle();

  if (warp < kTeamedWarps) {
    init_ring(block.shared, plan.weights, 1, plan.choice.team_warps, warp, kTeamedWarps);
  } else if (warp == kXWarp) {
    if (ptx::elect_one()) ptx::mbarrier_init(block.started(), 1);
    if (!plan.choice.norms)
      init_ring(block.shared, plan.x, x_arrivals(params), plan.x_chunks * plan.choice.team_warps, 0,
                1);
  } else if (warp == kSpareWarp && plan.choice.split_k > 1) {
    init_ring(block.shared, plan.inbox, 1, 1, 0, 1);
    if (ptx::elect_one()) open_inbox<Product>(block);
  }
  __syncthreads();
  if (plan.choice.split_k > 1) cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);

  // Each role describes the block anew: a value that both used would have to fit the smaller
  // budget.
  if (warp < kTeamedWarps) {
    ptx::grow_registers<104>();
    consume<Product>(DecodeBlock(params, shared), warp);
  } else {
    ptx::shrink_registers<32>();
    const DecodeBlock block(params, shared);
    if (warp < kTeamedWarps + plan.feeders)
      feed_weights<Product::kBits, Product::kHasParams>(block, warp - kTeamedWarps);
    if (warp == kXWarp && !plan.choice.norms) feed_x<Product::kSlabs>(block);
    if (warp == kSpareWarp) {
      warm_constants(params.problem.epilogue);
      if constexpr (kMayNorm<Product> && Product::kBits < 16) prefetch_later_weights(block);
      warm_epilogue(block);
    }
  }
}

}  // namespace nybble::gemm
