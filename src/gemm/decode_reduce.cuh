// Adds up a block's sums over its teams, then over the cluster, in a fixed order, and stores them.
//
// Sums travel in fragments of one tile by eight tokens. A warp adds up one fragment at a time, each
// lane taking four adjacent outputs of one token.
#pragma once

#include "device/ring.cuh"
#include "device/vector.cuh"
#include "gemm/decode_block.cuh"
#include "ptx/copy.cuh"

namespace nybble::gemm {

template <class Product>
class DecodeReduction {
  using T = typename Product::Number;
  static constexpr int kTokenTiles = Product::kTokenTiles;
  static constexpr int kCodeBytes = block_code_bytes(Product::kBits);
  static_assert(kTokenTiles * kFragmentBytes <= kCodeBytes, "sums replace their tile's codes");

 public:
  __device__ DecodeReduction(const DecodeBlock& block, int warp) : block_(block), warp_(warp) {}

  /// The sums that block `rank` of a cluster finishes are those of the tiles `rank`, `rank +
  /// split_k` and so on. Called by one thread.
  __device__ static void open_inbox(const DecodeBlock& block) {
    const int split_k = block.plan.choice.split_k;
    const int parts = (block.tiles.count - block.rank + split_k - 1) & -split_k;
    ptx::mbarrier_expect(inbox(block).full(), parts * kTokenTiles * kFragmentBytes);
  }

  /// Puts a warp's sums for one tile over that tile's `codes`, in its team's first slot.
  __device__ void put(ptx::SharedAddress codes, const typename Product::Sums& sums) const {
    const unsigned pair = block_.lane / kPairLanes;
    const ptx::SharedAddress first = codes + pair / 2 * 64 + block_.lane % 4 * 16 + pair % 2 * 8;
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        ptx::shared_at<float2>(first + i * kFragmentBytes + j * 256) = {sums[i][j], sums[i][2 + j]};
      }
    }
  }

  __device__ void finish() const {
    const DecodePlan& plan = block_.plan;
    const int split_k = plan.choice.split_k;
    const int first_tile = static_cast<unsigned>(warp_) / kTokenTiles;
    const int offset =
        static_cast<unsigned>(warp_) % kTokenTiles * kFragmentBytes + 16 * block_.lane;
    const RingSlot box = inbox(block_);
    ptx::SharedAddress parts =
        ring_slot(block_.shared, plan.weights, 0).data() + offset + first_tile * kCodeBytes;
    const ptx::SharedAddress received = box.data() + offset;

    // The tiles that this warp stores, and where their parts are.
    int tile = first_tile;
    int tile_step = kTileStep;
    int part_count = plan.teams;
    int part_stride = plan.weights.slot_bytes;
    int parts_step = kTileStep * kCodeBytes;

    ptx::named_barrier(1, 32 * kDecodeWarps);
    if (split_k > 1) {
#pragma unroll 1
      for (; tile < block_.tiles.count; tile += kTileStep, parts += kTileStep * kCodeBytes) {
        const int owner = tile & (split_k - 1);
        ptx::send_to_block(owner, received + (tile - owner + block_.rank) * kPartBytes,
                           add_up(parts, part_count, part_stride), box.full());
      }
      tile = first_tile * split_k + block_.rank;
      tile_step = kTileStep * split_k;
      parts = received + first_tile * split_k * kPartBytes;
      part_count = split_k;
      part_stride = kPartBytes;
      parts_step = tile_step * kPartBytes;
      if (tile < block_.tiles.count) ptx::mbarrier_wait(box.full(), 0);
    }
#pragma unroll 1
    for (; tile < block_.tiles.count; tile += tile_step, parts += parts_step) {
      store(tile, add_up(parts, part_count, part_stride));
    }
  }

 private:
  static constexpr int kTileStep = kDecodeWarps / kTokenTiles;
  static constexpr int kPartBytes = kTokenTiles * kFragmentBytes;

  __device__ static RingSlot inbox(const DecodeBlock& block) {
    return ring_slot(block.shared, block.plan.inbox, 0);
  }

  // Adds 1, 2, 4 or 8 values that lie `stride` bytes apart. This code runs once, from a cold
  // instruction cache, so it is kept short.
  __device__ static float4 add_up(ptx::SharedAddress first, int count, int stride) {
    float4 sum = ptx::shared_at<float4>(first);
    float4 second{};
    if (count > 1) second = ptx::shared_at<float4>(first + stride);
#pragma unroll 1
    for (int i = 2; i < count; i += 2) {
      first += 2 * stride;
      sum = add(sum, ptx::shared_at<float4>(first));
      second = add(second, ptx::shared_at<float4>(first + stride));
    }
    return add(sum, second);
  }

  __device__ void store(int tile, float4 sum) const {
    constexpr float kEven = Product::Decoder::kEvenFactor;
    constexpr float kOdd = Product::Decoder::kOddFactor;
    // All of a warp's fragments are for the same eight tokens.
    const unsigned token = static_cast<unsigned>(warp_) % kTokenTiles * kMmaTokens +
                           block_.lane % 4 * 2 + block_.lane / 16;
    const int col =
        (block_.tiles.first + tile) * kTileRows + block_.lane / 4 % 4 * Epilogue::kWidth;
    if (token >= block_.plan.tokens) return;
    block_.problem.epilogue.finish<T>(token, col,
                                      {sum.x * kEven, sum.y * kOdd, sum.z * kEven, sum.w * kOdd});
  }

  const DecodeBlock& block_;
  int warp_;
};

}  // namespace nybble::gemm
