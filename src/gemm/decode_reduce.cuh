// Adds up a decode block's sums over its teams, then over the cluster, in a fixed order, and stores
// them. Block `rank` of a cluster finishes the tiles `rank`, `rank + split_k` and so on.
#pragma once

#include "device/ring.cuh"
#include "gemm/decode_block.cuh"
#include "gemm/team_sums.cuh"
#include "ptx/copy.cuh"

namespace nybble::gemm {

/// Called by one thread.
template <class Product>
__device__ void open_inbox(const DecodeBlock& block) {
  const int split_k = block.plan.choice.split_k;
  const int parts = (block.tiles.count - block.rank + split_k - 1) & -split_k;
  ptx::mbarrier_expect(ring_slot(block.shared, block.plan.inbox, 0).full(),
                       parts * TeamSums<Product>::kTileBytes);
}

/// Each team's sums lie over the codes in its first slot.
template <class Product>
__device__ __forceinline__ void reduce_and_store(const DecodeBlock& block, int warp) {
  using Sums = TeamSums<Product>;
  const Sums sums(warp);
  const DecodePlan& plan = block.plan;
  const int split_k = plan.choice.split_k;
  const RingSlot inbox = ring_slot(block.shared, plan.inbox, 0);
  const ptx::SharedAddress received = inbox.data + sums.offset();

  // The tiles that this warp stores, and where their parts are.
  int tile = sums.first_tile();
  int tile_step = Sums::kTileStep;
  ptx::SharedAddress parts =
      ring_slot(block.shared, plan.weights, 0).data + sums.offset() + tile * Product::kCodeBytes;
  int parts_step = tile_step * Product::kCodeBytes;
  int part_count = plan.teams.count;
  int part_stride = plan.weights.slot_bytes;

  ptx::named_barrier(1, 32 * kTeamedWarps);
  if (split_k > 1) {
#pragma unroll 1
    for (; tile < block.tiles.count; tile += tile_step, parts += parts_step) {
      const int owner = tile & (split_k - 1);
      ptx::send_to_block(owner, received + (tile - owner + block.rank) * Sums::kTileBytes,
                         Sums::add_up(parts, part_count, part_stride), inbox.full());
    }
    tile = sums.first_tile() * split_k + block.rank;
    tile_step *= split_k;
    parts = received + (tile - block.rank) * Sums::kTileBytes;
    parts_step = tile_step * Sums::kTileBytes;
    part_count = split_k;
    part_stride = Sums::kTileBytes;
    if (tile < block.tiles.count) ptx::mbarrier_wait(inbox.full(), 0);
  }
#pragma unroll 1
  for (; tile < block.tiles.count; tile += tile_step, parts += parts_step) {
    sums.store(block.problem.epilogue, {0, plan.tokens}, block.tiles.first + tile,
               Sums::add_up(parts, part_count, part_stride));
  }
}

}  // namespace nybble::gemm
