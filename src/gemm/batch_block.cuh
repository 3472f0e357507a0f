// One block's share of a batch GEMM.
#pragma once

#include "gemm/batch_plan.h"
#include "gemm/params.h"
#include "ptx/shared.cuh"

namespace nybble::gemm {

enum class Decoding {
  kGeneral,      ///< Of a chunk with one group, or of an unquantized one.
  kSmallGroups,  ///< Of a chunk with several.
  kSymmetric,    ///< Of one group in bf16, without zero points.
};

template <class T, int kBits_, Decoding kDecoding_, int kSize>
struct BatchShape {
  using Number = T;
  static constexpr int kBits = kBits_;
  static constexpr bool kDense = kBits == 16;
  static constexpr Decoding kDecoding = kDecoding_;
  static constexpr bool kSmallGroups = kDecoding == Decoding::kSmallGroups;
  static constexpr int kTokens = kPatchSizes[kSize].tokens;
  static constexpr int kWarps = kPatchSizes[kSize].warps;
  static constexpr int kWarpTiles = kPatchSizes[kSize].warp_tiles;
  static constexpr int kTiles = kWarps * kWarpTiles;
  static constexpr int kThreads = 32 * (kWarps + 4);
  static constexpr int kBoxTiles = BatchPlan::kBoxTiles;

  // Within a slot's data.
  static constexpr int kSlabBytes = kTokens * kSlabRowBytes;
  static constexpr int kCodesOffset = 2 * kSlabBytes;
  static constexpr int kParamsOffset = kCodesOffset + kTiles * block_code_bytes(kBits);

  /// A helper's sums reach their owner through its ring, in place of x: a warpgroup's tiles a slot.
  static constexpr int kSumSlots = kTiles / 4;
  static constexpr int kSumSlotBytes = kCodesOffset;

  /// For each eight tokens: tokens 2t and 2t + 1 of the lane's even row, then of its odd row.
  using Sums = float[kWarpTiles][kTokens / 2];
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
    return params.workspace + plan.signal_bytes() + place * Shape::kSumSlots * Shape::kSumSlotBytes;
  }

  const Params<BatchPlan>& params;
  const ptx::SharedAddress shared;
  const Problem& problem = params.problem;
  const BatchPlan& plan = params.plan;
  const BatchDivisors& divisors = params.plan.divisors;

  const unsigned lane = threadIdx.x % 32;
  const int rank = blockIdx.x % divisors.split_k;  ///< In the cluster.
  const int cluster = blockIdx.x / divisors.split_k;

 private:
  __device__ __forceinline__ void locate(Task& task, int patch) const {
    constexpr int kBand = BatchPlan::kBand;
    const int band = patch / divisors.band_patches * kBand;
    const int index = patch % divisors.band_patches;
    const bool is_whole = band + kBand <= plan.token_ranges;
    const int row = is_whole ? index / kBand : index / divisors.last_band;
    const int range = band + (is_whole ? index % kBand : index % divisors.last_band);
    const int tile = row * Shape::kTiles;
    const int token = range * Shape::kTokens;
    const int count = min(Shape::kTokens, static_cast<int>(problem.m));
    task.tiles = {tile, min(Shape::kTiles, problem.weight.layout.tiles - tile)};
    task.tokens = {min(token, static_cast<int>(problem.m) - count), count};
    task.borrowed = token - task.tokens.first;
  }
};

}  // namespace nybble::gemm
