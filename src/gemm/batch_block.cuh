// One block's share of a batch GEMM.
#pragma once

#include "device/ring.cuh"
#include "device/turns.cuh"
#include "gemm/batch_plan.h"
#include "gemm/params.h"
#include "ptx/pair.cuh"
#include "ptx/shared.cuh"

namespace nybble::gemm {

enum class Decoding {
  kGeneral,      ///< Of a chunk with one group, or of an unquantized one.
  kSmallGroups,  ///< Of a chunk with several.
  kSymmetric,    ///< Of one group in bf16, without zero points.
};

template <class Number_, Scheme kScheme_, int kBits_, Decoding kDecoding_, int kSize>
struct BatchShape {
  using Number = Number_;
  using Sum = SumOf<kScheme_>;
  static constexpr Scheme kScheme = kScheme_;
  static constexpr bool kTakesBytes = kScheme != Scheme::kWeightOnly;
  static constexpr int kBits = kBits_;
  static constexpr bool kDense = kBits == 16;
  static constexpr Decoding kDecoding = kDecoding_;
  static constexpr bool kSmallGroups = kDecoding == Decoding::kSmallGroups;
  static constexpr PatchSize kPatch = kPatchSizes[kSize];
  static constexpr int kTokens = kPatch.tokens;
  static constexpr int kWarps = kPatch.warps;
  static constexpr int kWarpTiles = kPatch.warp_tiles;
  static constexpr bool kMayPair = kPatch.may_pair(kScheme);
  static constexpr int kTiles = kWarps * kWarpTiles;
  static constexpr int kCrews = kPatch.crews;
  static constexpr int kAllWarps = kCrews * kWarps;  ///< That multiply.
  static constexpr int kThreads = 32 * (kAllWarps + 4);
  static constexpr int kBoxTiles = BatchPlan::kBoxTiles;

  // A thread's registers: all that the block has, but for the producers'.
  static constexpr int kProducerRegisters = kTakesBytes && kWarpTiles * kTokens >= 256 ? 40 : 56;
  static constexpr int kRegisters =
      (65536 / kThreads / 8 * 8 * kThreads - 128 * kProducerRegisters) / (32 * kAllWarps) / 8 * 8;

  // Within a slot's data.
  static constexpr int kSlabs = kTakesBytes ? 1 : kChunkSlabs;
  static constexpr int kSlabBytes = kTokens * kSlabRowBytes;
  static constexpr int kCodesOffset = kSlabs * kSlabBytes;
  static constexpr int kParamsOffset = kCodesOffset + kTiles * block_code_bytes(kBits);

  /// A helper's sums reach their owner through its ring, in place of x: so many warps' tiles a
  /// slot.
  static constexpr int kSumSlotWarps = 2 * kSlabs;
  static constexpr int kSumSlots = kTiles / kSumSlotWarps;
  static constexpr int kSumSlotBytes = kCodesOffset;

  /// Each is one wgmma's. For each eight tokens it has tokens 2t and 2t + 1 of two rows.
  using Sums = Sum[kWarpTiles][kTokens / 2];

  /// Those rows are a tile's pair. But wgmma reads cores at even distances, so there one has the
  /// even rows of a warp's two tiles, and the other their odd rows.
  __device__ static Sum sum(const Sums& sums, int tile, int group, int odd_row, int odd_token) {
    constexpr bool kSwapped = is_in_cores(kScheme) && kWarpTiles == 2;
    return sums[kSwapped ? odd_row : tile][4 * group + 2 * (kSwapped ? tile : odd_row) + odd_token];
  }
};

/// Some chunks of one patch.
struct Task {
  Range tiles;
  Range tokens;

  /// Tokens at its start that belong to the patch before. A tensor copy is slow where it leaves x,
  /// so the last patch moves back to end at the last token.
  int borrowed;

  Range chunks;
  int gives;    ///< For a helper, the place in the workspace for its sums. Otherwise -1.
  Range takes;  ///< For an owner, the places of its helpers' sums.
};

template <class Shape>
struct BatchBlock {
  __device__ BatchBlock(const Params<BatchPlan>& params, const void* shared_memory)
      : params(params), shared(ptx::shared_address(shared_memory)) {}

  /// A block helps first, so that its sums are there before they are needed.
  template <class Function>
  __device__ __forceinline__ void for_each_task(const Function& function) const {
    const LastWave& last = plan.last_wave;
    const int chunks = problem.weight.layout.chunks;
    const int whole = static_cast<int>(plan.whole_patches);
    int helped = cluster * last.share;  // Counts over the tails of all patches.
    const int helped_end = min(helped + last.share, last.owners * last.tail);
    int next = cluster;
#pragma unroll 1
    while (true) {
      Task task{.chunks = plan.block_chunks[rank], .gives = -1};
      int patch = next;
      if (helped < helped_end) {
        const int index = helped / divisors.tail;
        const int left = (index + 1) * last.tail - helped;
        patch = whole + index;
        task.chunks = {chunks - left, min(left, helped_end - helped)};
        task.gives = cluster + index;
        helped += task.chunks.count;
      } else {
        if (next >= whole) {
          const int index = cluster - last.helpers;
          if (next >= whole + plan.clusters || index < 0 || index >= last.owners) return;
          const int first = index * last.tail / divisors.share;
          patch = whole + index;
          task.chunks.count -= last.tail;
          task.takes = {first + index, ((index + 1) * last.tail - 1) / divisors.share - first + 1};
        }
        next += plan.clusters;
      }
      locate(task, patch);
      function(task);
      __syncwarp();  // Without it, ptxas gives up uniform registers for the whole kernel.
    }
  }

  __device__ char* handed_sums(int place) const {
    return params.workspace + plan.signal_bytes() +
           own(place) * Shape::kSumSlots * Shape::kSumSlotBytes;
  }

  /// This block's part of a place, which a pair shares.
  __device__ int own(int place) const { return is_paired() ? 2 * place + side : place; }

  __device__ bool is_paired() const {
    return Shape::kMayPair && plan.choice.sharing != Sharing::kNone;
  }

  /// This block's side if its pair shares that operand, and otherwise -1.
  __device__ int side_for(Sharing operand) const {
    return Shape::kMayPair && plan.choice.sharing == operand ? side : -1;
  }

  /// Tells the producers of a slot of the ring that this warp has read it.
  __device__ __forceinline__ void release(RingSlot slot, bool wanted = true) const {
    if constexpr (Shape::kMayPair && ptx::kArrival > 1) {
      slot.release(wanted);
      ptx::arrive_at_block(1 - side, slot.empty(), wanted && is_paired() && lane == 0);
    } else if constexpr (Shape::kMayPair) {
      __syncwarp();
      ptx::arrive_at_block(told_block, slot.empty(), wanted && told_block >= 0);
    } else {
      slot.release(wanted);
    }
  }

  const Params<BatchPlan>& params;
  const ptx::SharedAddress shared;
  const Problem& problem = params.problem;
  const BatchPlan& plan = params.plan;
  const BatchDivisors& divisors = params.plan.divisors;

  const unsigned lane = threadIdx.x % 32;
  const int side = blockIdx.x % 2;                                   ///< In a pair.
  const int rank = is_paired() ? 0 : blockIdx.x % divisors.cluster;  ///< Among those that split k.
  const int cluster = blockIdx.x / divisors.cluster;

 private:
  // The block that this lane tells of a release, or -1.
  const int told_block =
      Shape::kMayPair
          ? ptx::pinned(lane >= plan.choice.sides() ? -1 : rank + static_cast<int>(lane))
          : 0;

  __device__ __forceinline__ void locate(Task& task, int patch) const {
    constexpr int kBand = BatchPlan::kBand;
    const int band = patch / divisors.band_patches * kBand;
    const int index = patch % divisors.band_patches;
    const bool is_whole = band + kBand <= plan.token_ranges;
    const int row = is_whole ? index / kBand : index / divisors.last_band;
    const int range = band + (is_whole ? index % kBand : index % divisors.last_band);
    const int tile = (side_for(Sharing::kX) < 0 ? row : 2 * row + side) * Shape::kTiles;
    const int token = (side_for(Sharing::kWeights) < 0 ? range : 2 * range + side) * Shape::kTokens;
    const int count = min(Shape::kTokens, static_cast<int>(problem.m));
    task.tiles = {tile, min(Shape::kTiles, problem.weight.layout.tiles - tile)};
    task.tokens = {min(token, static_cast<int>(problem.m) - count), count};
    task.borrowed = token - task.tokens.first;
  }
};

}  // namespace nybble::gemm
