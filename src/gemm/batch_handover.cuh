// Passes a helper's sums to their patch's owner. Each lane's sums go to the same lane there.
#pragma once

#include "device/ring.cuh"
#include "device/vector.cuh"
#include "gemm/batch_block.cuh"

namespace nybble::gemm {

template <class Shape>
class Handover {
  using Sum = typename Shape::Sum;
  using Sums = typename Shape::Sums;
  static constexpr int kSlotWarps = Shape::kSumSlotWarps;
  static constexpr int kGroups = Shape::kTokens / kMmaTokens;

 public:
  __device__ Handover(const BatchBlock<Shape>& block, int warp)
      : block_(block), warp_(warp), ring_(block.shared, block.plan.handover) {}

  __device__ __forceinline__ void give(const Sums& sums, int place) {
    char* first = block_.handed_sums(place) + slot_of(0) * Shape::kSumSlotBytes + offset();
#pragma unroll
    for (int tile = 0; tile < Shape::kWarpTiles; ++tile) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Sum* four = &sums[tile][4 * group];
        __stcg(reinterpret_cast<Four<Sum>*>(first +
                                            (slot_of(tile) - slot_of(0)) * Shape::kSumSlotBytes +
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
      for (int owner = 0; owner < Shape::kWarps / kSlotWarps; ++owner) {
        const RingSlot slot = ring.take_full();
        if (owner == warp_ / kSlotWarps) add(sums[tile], slot.data + offset());
        block_.release(slot);
      }
    }
  }

 private:
  __device__ int slot_of(int tile) const {
    return tile * (Shape::kWarps / kSlotWarps) + warp_ / kSlotWarps;
  }
  __device__ int offset() const {
    return warp_ % kSlotWarps * kGroups * kFragmentBytes + 16 * ptx::fresh_lane();
  }

  __device__ __forceinline__ static void add(Sum (&sums)[4 * kGroups], ptx::SharedAddress first) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto part = ptx::shared_at<Four<Sum>>(first + group * kFragmentBytes);
      Sum* four = &sums[4 * group];
      four[0] += part.x;
      four[1] += part.y;
      four[2] += part.z;
      four[3] += part.w;
    }
  }

  const BatchBlock<Shape>& block_;
  int warp_;
  SmallRingCursor<1> ring_;
};

}  // namespace nybble::gemm
