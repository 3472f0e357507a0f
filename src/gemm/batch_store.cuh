// Adds a patch's sums over the cluster, in a fixed order, and runs the epilogue.
//
// Sums move in fragments of one tile by eight tokens, each lane holding four adjacent outputs of
// one token. With split_k, the blocks of a cluster take the patch's groups of eight tokens in turn,
// and each warp sends its fragments to the same warp of their owner.
#pragma once

#include "device/ring.cuh"
#include "device/vector.cuh"
#include "gemm/batch_product.cuh"
#include "ptx/copy.cuh"

namespace nybble::gemm {

template <class Shape>
class BatchStore {
  using T = typename Shape::Number;
  using Sums = typename Shape::Sums;
  static constexpr int kWarpTiles = Shape::kWarpTiles;
  static constexpr int kGroups = Shape::kTokens / kMmaTokens;
  static constexpr int kGroupBytes = kWarpTiles * kFragmentBytes;

  // Fragments that are finished together. Many share the cost of the options, but take more code.
  static constexpr int kFewSets = 4;
  static constexpr int kManySets =
      kGroups * kWarpTiles / (kGroups * kWarpTiles > (Shape::kWarps > 8 ? 8 : 16) ? 2 : 1);

 public:
  __device__ BatchStore(const BatchBlock<Shape>& block, const Task& task, int warp)
      : block_(block), task_(task), warp_(warp) {}

  /// Asks L2 for what the epilogue will read, so that it does not wait for memory.
  __device__ void prefetch() const {
    if (first_col() >= epilogue_.n || !epilogue_.has_operands()) return;
#pragma unroll 1
    for (int token = block_.lane; token < task_.tokens.count; token += 32) {
      epilogue_.for_each_operand(task_.tokens.first + token, first_col(),
                                 [](const void* address) { ptx::prefetch_l2(address); });
    }
  }

  /// Makes this warp's inbox wait for the other blocks' sums.
  __device__ void open_inbox() const {
    const int turns = (groups() - block_.rank + split_k_ - 1) / split_k_;
    if (ptx::elect_one())
      ptx::mbarrier_expect(inbox().full(), turns * (split_k_ - 1) * kGroupBytes);
    __syncwarp();
  }

  __device__ __forceinline__ void store(Sums& sums) const {
    if (kGroups * kWarpTiles > kFewSets && split_k_ == 1 && epilogue_.vectors) {
#pragma unroll 1
      for (int group = 0; group < groups(); group += kManySets / kWarpTiles) {
        float values[kManySets][4];
        read(values, sums, 0);
        drop<kManySets>(sums);
        finish<true>(values, group, 1);
      }
      return;
    }

    if (split_k_ > 1) send(sums);
#pragma unroll 1
    for (int group = block_.rank; group < groups(); group += kFewSets / kWarpTiles * split_k_) {
      float values[kFewSets][4];
      split_k_ > 1 ? receive(values, group) : select(values, sums, group);
      finish<false>(values, group, split_k_);
    }
  }

 private:
  __device__ int groups() const { return ceil_div(task_.tokens.count, kMmaTokens); }
  __device__ int first_col() const { return (task_.tiles.first + warp_ * kWarpTiles) * kTileRows; }

  // Set `i * kWarpTiles + tile` is that tile's fragment for the group `first + i * step`.
  template <bool kVectors, int kSets>
  __device__ __forceinline__ void finish(float (&values)[kSets][4], int first, int step) const {
    const int first_token = first * kMmaTokens + block_.lane % 4 * 2 + block_.lane / 4 % 2;
    const int lane_col = first_col() + block_.lane / 8 * Epilogue::kWidth;
    epilogue_.finish<T, kVectors>(values, [&](int set) {
      const int token = first_token + set / kWarpTiles * step * kMmaTokens;
      const int col = lane_col + set % kWarpTiles * kTileRows;
      const bool has_col = col < epilogue_.n;
      return Epilogue::Place{task_.tokens.first + min(token, task_.tokens.count - 1),
                             has_col ? col : 0,
                             has_col && token >= task_.borrowed && token < task_.tokens.count};
    });
  }

  // Lanes of adjacent pairs of rows trade one token's sums for the other's.
  __device__ __forceinline__ float4 fragment(const Sums& sums, int group, int tile,
                                             bool second) const {
    constexpr float kFactor = BatchOperands<Shape>::kFactor;
    const float* four = &sums[tile][4 * group];
    const float even = __shfl_xor_sync(~0U, second ? four[0] : four[1], 4);
    const float odd = __shfl_xor_sync(~0U, second ? four[2] : four[3], 4);
    const float4 sum =
        second ? float4{even, odd, four[1], four[3]} : float4{four[0], four[2], even, odd};
    return {sum.x * kFactor, sum.y * kFactor, sum.z * kFactor, sum.w * kFactor};
  }

  template <int kSets>
  __device__ __forceinline__ void read(float (&values)[kSets][4], const Sums& sums,
                                       int group) const {
    // Unless pinned, every fragment's first step would be made ahead of the loop, and spill.
    const bool second = ptx::pinned(block_.lane / 4 % 2) == 1;
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      *reinterpret_cast<float4*>(values[set]) =
          fragment(sums, group + set / kWarpTiles, set % kWarpTiles, second);
    }
  }

  // Registers cannot be indexed. Either the sums that are left move to the front ...
  template <int kSets>
  __device__ __forceinline__ static void drop(Sums& sums) {
    constexpr int kDropped = 4 * kSets / kWarpTiles;
#pragma unroll
    for (auto& tile_sums : sums) {
#pragma unroll
      for (int i = kDropped; i < 4 * kGroups; ++i) tile_sums[i - kDropped] = tile_sums[i];
    }
  }

  // ... or each group is tested for in turn.
  __device__ __forceinline__ void select(float (&values)[kFewSets][4], const Sums& sums,
                                         int group) const {
#pragma unroll
    for (int first = 0; first < kGroups; first += kFewSets / kWarpTiles) {
      if (first == group) read(values, sums, first);
    }
  }

  __device__ RingSlot inbox() const { return ring_slot(block_.shared, block_.plan.inboxes, warp_); }

  // An inbox holds [turn][sender] groups.
  __device__ __forceinline__ void send(const Sums& sums) const {
    // Past the wait, every block's barriers are set up, and its inboxes are free.
    if (block_.plan.inboxes_cover_ring()) cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
    cuda::ptx::barrier_cluster_wait();

    ptx::SharedAddress target = inbox().data + block_.rank * kGroupBytes + 16 * block_.lane;
    int owner = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        const float4 sum = fragment(sums, group, tile, block_.lane / 4 % 2 == 1);
        if (owner == block_.rank) ptx::shared_at<float4>(target + tile * kFragmentBytes) = sum;
        if (owner != block_.rank && group < groups())
          ptx::send_to_block(owner, target + tile * kFragmentBytes, sum, inbox().full());
      }
      if (++owner == split_k_) {
        owner = 0;
        target += split_k_ * kGroupBytes;
      }
    }
    ptx::mbarrier_wait(inbox().full(), 0);
  }

  __device__ __forceinline__ void receive(float (&values)[kFewSets][4], int group) const {
    const ptx::SharedAddress first =
        inbox().data + (group - block_.rank) * kGroupBytes + 16 * block_.lane;
    auto* sums = reinterpret_cast<float4*>(values);
#pragma unroll
    for (int set = 0; set < kFewSets; ++set) sums[set] = {};
#pragma unroll 2
    for (int sender = 0; sender < split_k_; ++sender) {
#pragma unroll
      for (int set = 0; set < kFewSets; ++set) {
        // Groups that do not exist read the first one again.
        const int turn = group + set / kWarpTiles * split_k_ < groups() ? set / kWarpTiles : 0;
        const int offset =
            (turn * split_k_ + sender) * kGroupBytes + set % kWarpTiles * kFragmentBytes;
        sums[set] = add(sums[set], ptx::shared_at<float4>(first + offset));
      }
    }
  }

  const BatchBlock<Shape>& block_;
  const Epilogue& epilogue_ = block_.problem.epilogue;
  const int split_k_ = block_.plan.choice.split_k;
  const Task& task_;
  int warp_;
};

}  // namespace nybble::gemm
