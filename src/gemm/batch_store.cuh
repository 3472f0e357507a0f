// Adds a patch's sums over the cluster, in a fixed order, and runs the epilogue.
//
// Sums move in fragments of one tile by eight tokens, each lane holding four adjacent outputs of
// one token. With split_k, the blocks of a cluster take the patch's groups of eight tokens in turn,
// and each warp sends its fragments to the same warp of their owner.
#pragma once

#include "device/ring.cuh"
#include "device/vector.cuh"
#include "gemm/batch_product.cuh"
#include "gemm/batch_scales.cuh"
#include "ptx/copy.cuh"

namespace nybble::gemm {

template <class Shape>
class BatchStore {
  using T = typename Shape::Number;
  using Sum = typename Shape::Sum;
  using Sums = typename Shape::Sums;
  static constexpr int kWarpTiles = Shape::kWarpTiles;
  static constexpr int kGroups = Shape::kTokens / kMmaTokens;
  static constexpr int kGroupBytes = kWarpTiles * kFragmentBytes;

  // Fragments that are finished together. Many share the cost of the options, but take more code.
  static constexpr int kFewSets =
      Shape::kTakesBytes && Shape::kTokens >= 128 && Shape::kRegisters > 200 ? 8 : 4;
  static constexpr int kManySets =
      kGroups * kWarpTiles / (kGroups * kWarpTiles > (Shape::kWarps > 8 ? 8 : 16) ? 2 : 1);

 public:
  __device__ BatchStore(const BatchBlock<Shape>& block, const Task& task, int warp)
      : block_(block), task_(task), warp_(warp) {}

  /// Comes before the products.
  __device__ void prepare() const {
    if (split_k_ > 1) open_inbox();
    prefetch();
  }

  __device__ __forceinline__ void store(Sums& sums) const {
    if (kGroups * kWarpTiles > kFewSets && split_k_ == 1 && epilogue_.vectors) {
#pragma unroll 1
      for (int group = 0; group < groups(); group += kManySets / kWarpTiles) {
        float values[kManySets][4];
        read(values, sums, 0);
        drop<kManySets>(sums);
        epilogue_.finish<T, true>(values, places(group, 1));
      }
      return;
    }

    if (split_k_ > 1) send(sums);
#pragma unroll 1
    for (int group = block_.rank; group < groups(); group += kFewSets / kWarpTiles * split_k_) {
      float values[kFewSets][4];
      split_k_ > 1 ? receive(values, group) : select(values, sums, group);
      epilogue_.finish<T>(values, places(group, split_k_));
    }
  }

  /// The same for 8-bit activations.
  __device__ __forceinline__ void store(const Sums& sums, const PatchScales<Shape>& scales) const {
    if (split_k_ > 1) send(sums);
#pragma unroll 1
    for (int group = block_.rank; group < groups(); group += kFewSets / kWarpTiles * split_k_) {
      Sum values[kFewSets][4];
      split_k_ > 1 ? receive(values, group) : select(values, sums, group);
      finish_scaled(values, group, scales);
    }
  }

 private:
  __device__ int groups() const { return ceil_div(task_.tokens.count, kMmaTokens); }
  __device__ int first_col() const { return (task_.tiles.first + warp_ * kWarpTiles) * kTileRows; }

  // Asks L2 for what the epilogue will read, so that it does not wait for memory.
  __device__ void prefetch() const {
    if (first_col() >= epilogue_.n || !epilogue_.has_operands()) return;
#pragma unroll 1
    for (int token = lane_; token < task_.tokens.count; token += 32) {
      epilogue_.for_each_operand(task_.tokens.first + token, first_col(),
                                 [](const void* address) { ptx::prefetch_l2(address); });
    }
  }

  // Makes this warp's inbox wait for the other blocks' sums.
  __device__ void open_inbox() const {
    const int turns = (groups() - block_.rank + split_k_ - 1) / split_k_;
    if (ptx::elect_one())
      ptx::mbarrier_expect(inbox().full(), turns * (split_k_ - 1) * kGroupBytes);
    __syncwarp();
  }

  // Set `i * kWarpTiles + tile` is that tile's fragment for the group `first + i * step`.
  __device__ __forceinline__ Places<kWarpTiles> places(int first, int step) const {
    const int token = lane_token(first);
    Places<kWarpTiles> places{
        task_.tokens.first + token,
        first_col() + static_cast<int>(ptx::fresh_lane()) / 8 * Epilogue::kWidth, step * kMmaTokens,
        token - task_.borrowed};
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile)
      places.counts[tile] =
          places.col_of(tile) < epilogue_.n ? task_.tokens.count - task_.borrowed : 0;
    return places;
  }

  __device__ int lane_token(int group) const {
    return group * kMmaTokens + lane_ % 4 * 2 + lane_ / 4 % 2;
  }

  __device__ __forceinline__ void finish_scaled(Sum (&values)[kFewSets][4], int first,
                                                const PatchScales<Shape>& scales) const {
    const auto at = places(first, split_k_);
    const auto columns_of = [&](int set) {
      return scales.columns[(warp_ * kWarpTiles + set % kWarpTiles) * 4 + lane_ / 8];
    };
    const auto varying_of = [&](int set, int /*i*/) {
      return scales.varying[lane_token(0) + min(first * kMmaTokens + at.tokens_on(set),
                                                Shape::kTokens - kMmaTokens)];
    };
    if (epilogue_.vectors) {
      Scaling::Columns columns[kWarpTiles];
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) columns[tile] = columns_of(tile);
      return epilogue_.finish_scaled<true>(
          values, at, [&](int set) { return columns[set % kWarpTiles]; }, varying_of);
    }
#pragma unroll 1
    for (int set = 0; set < kFewSets; ++set) {
      if (at.exists(set))
        epilogue_.finish_scaled(at.token + at.tokens_on(set), at.col_of(set), values[0],
                                columns_of(set), varying_of(set, 0));
#pragma unroll
      for (int i = 4; i < 4 * kFewSets; ++i) values[i / 4 - 1][i % 4] = values[i / 4][i % 4];
    }
    __syncwarp();
  }

  // Lanes of adjacent pairs of rows trade one token's sums for the other's.
  __device__ __forceinline__ Four<Sum> fragment(const Sums& sums, int group, int tile,
                                                bool second) const {
    const auto at = [&](int i) { return Shape::sum(sums, tile, group, i / 2, i % 2); };
    const Sum even = __shfl_xor_sync(~0U, second ? at(0) : at(1), 4);
    const Sum odd = __shfl_xor_sync(~0U, second ? at(2) : at(3), 4);
    const Four<Sum> sum =
        second ? Four<Sum>{even, odd, at(1), at(3)} : Four<Sum>{at(0), at(2), even, odd};
    if constexpr (Shape::kTakesBytes) {
      return sum;
    } else {
      constexpr float kFactor = BatchOperands<Shape>::kFactor;
      return {sum.x * kFactor, sum.y * kFactor, sum.z * kFactor, sum.w * kFactor};
    }
  }

  template <int kSets>
  __device__ __forceinline__ void read(Sum (&values)[kSets][4], const Sums& sums, int group) const {
    // Unless pinned, every fragment's first step would be made ahead of the loop, and spill.
    const bool second = ptx::pinned(lane_ / 4 % 2) == 1;
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      *reinterpret_cast<Four<Sum>*>(values[set]) =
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
  __device__ __forceinline__ void select(Sum (&values)[kFewSets][4], const Sums& sums,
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

    ptx::SharedAddress target = inbox().data + block_.rank * kGroupBytes + 16 * lane_;
    int owner = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        const Four<Sum> sum = fragment(sums, group, tile, lane_ / 4 % 2 == 1);
        if (owner == block_.rank) ptx::shared_at<Four<Sum>>(target + tile * kFragmentBytes) = sum;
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

  __device__ __forceinline__ void receive(Sum (&values)[kFewSets][4], int group) const {
    const ptx::SharedAddress first =
        inbox().data + (group - block_.rank) * kGroupBytes + 16 * lane_;
    auto* sums = reinterpret_cast<Four<Sum>*>(values);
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
        sums[set] = add(sums[set], ptx::shared_at<Four<Sum>>(first + offset));
      }
    }
  }

  const BatchBlock<Shape>& block_;
  const Epilogue& epilogue_ = block_.problem.epilogue;
  const int split_k_ = block_.plan.choice.split_k;
  const Task& task_;
  int warp_;
  unsigned lane_ = ptx::fresh_lane();
};

}  // namespace nybble::gemm
