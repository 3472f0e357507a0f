// Passes a helper's sums to their patch's owner. Each lane's sums go to the same lane there.
#pragma once

#include "device/ring.cuh"
#include "gemm/batch_block.cuh"

namespace nybble::gemm {

template <class Shape>
class Handover {
  using Sums = typename Shape::Sums;
  static constexpr int kGroups = Shape::kTokens / kMmaTokens;

 public:
  __device__ Handover(const BatchBlock<Shape>& block, int warp)
      : block_(block),
        warp_(warp),
        ring_(RingCursor::all_free(block.shared, block.plan.handover)) {}

  __device__ __forceinline__ void give(const Sums& sums, int place) {
    char* first = block_.handed_sums(place) + slot_of(0) * Shape::kSumSlotBytes + offset();
#pragma unroll
    for (int tile = 0; tile < Shape::kWarpTiles; ++tile) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const float* four = &sums[tile][4 * group];
        __stcg(
            reinterpret_cast<float4*>(first + (slot_of(tile) - slot_of(0)) * Shape::kSumSlotBytes +
                                      group * kFragmentBytes),
            {four[0], four[1], four[2], four[3]});
      }
    }
    __syncwarp();
    ptx::mbarrier_arrive_once(ring_.take_released().full(), true);
  }

  /// Adds the sums of the next helper.
  __device__ __forceinline__ void take(Sums& sums, RingCursor& ring) const {
#pragma unroll
    for (int tile = 0; tile < Shape::kWarpTiles; ++tile) {
#pragma unroll 1
      for (int owner = 0; owner < Shape::kWarps / 4; ++owner) {
        const RingSlot slot = ring.take_full();
        if (owner == warp_ / 4) add(sums[tile], slot.data + offset());
        slot.release();
      }
    }
  }

 private:
  __device__ int slot_of(int tile) const { return tile * (Shape::kWarps / 4) + warp_ / 4; }
  __device__ int offset() const { return warp_ % 4 * kGroups * kFragmentBytes + 16 * block_.lane; }

  __device__ __forceinline__ static void add(float (&sums)[4 * kGroups], ptx::SharedAddress first) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float4 part = ptx::shared_at<float4>(first + group * kFragmentBytes);
      float* four = &sums[4 * group];
      four[0] += part.x;
      four[1] += part.y;
      four[2] += part.z;
      four[3] += part.w;
    }
  }

  const BatchBlock<Shape>& block_;
  int warp_;
  RingCursor ring_;
};

}  // namespace nybble::gemm
