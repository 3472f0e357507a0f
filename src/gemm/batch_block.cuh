// One block's share of a batch GEMM.
#pragma once

#include "gemm/batch_plan.h"
#include "gemm/params.h"
#include "ptx/shared.cuh"

namespace nybble::gemm {

struct Patch {
  Range tiles;
  Range tokens;

  /// Tokens at its start that belong to the patch before. A tensor copy is slow where it leaves x,
  /// so the last patch moves back to end at the last token.
  int borrowed;
};

template <class T, int kBits_, bool kSmallGroups_, int kTokens_, int kWarpTiles_>
struct BatchShape {
  using Number = T;
  static constexpr int kBits = kBits_;
  static constexpr bool kSmallGroups = kSmallGroups_;  ///< More than one group in a chunk.
  static constexpr int kTokens = kTokens_;
  static constexpr int kWarpTiles = kWarpTiles_;
  static constexpr int kTiles = kBatchWarps * kWarpTiles;

  // Within a slot's data.
  static constexpr int kSlabBytes = kTokens * kSlabRowBytes;
  static constexpr int kCodesOffset = 2 * kSlabBytes;
  static constexpr int kParamsOffset = kCodesOffset + kTiles * block_code_bytes(kBits);

  /// For each eight tokens: tokens 2t and 2t + 1 of the lane's even row, then of its odd row.
  using Sums = float[kWarpTiles][kTokens / 2];
};

template <class Shape>
struct BatchBlock {
  __device__ BatchBlock(const Params<BatchPlan>& params, const void* shared_memory)
      : params(params), shared(ptx::shared_address(shared_memory)) {}

  /// Patches go in bands of a few token ranges, so that those running together share both their
  /// weights and their x in L2.
  template <class Function>
  __device__ __forceinline__ void for_each_patch(const Function& function) const {
    constexpr int kBand = 8;
    const int ranges = static_cast<int>(ceil_div(problem.m, Shape::kTokens));
    int band = 0;                                  // Its first range.
    int index = blockIdx.x / plan.choice.split_k;  // Within the band.
#pragma unroll 1
    while (band < ranges) {
      const int width = min(kBand, ranges - band);
      if (index >= width * plan.patch_rows) {
        index -= width * plan.patch_rows;
        band += kBand;
        continue;
      }
      const int tile = index / width * Shape::kTiles;
      const int token = (band + index % width) * Shape::kTokens;
      const int count = min(Shape::kTokens, static_cast<int>(problem.m));
      const int first = min(token, static_cast<int>(problem.m) - count);
      function(Patch{
          {tile, min(Shape::kTiles, problem.layout.tiles - tile)}, {first, count}, token - first});
      index += plan.clusters;
    }
  }

  const Params<BatchPlan>& params;
  const ptx::SharedAddress shared;
  const Problem& problem = params.problem;
  const BatchPlan& plan = params.plan;

  const unsigned lane = threadIdx.x % 32;
  const int rank = blockIdx.x % plan.choice.split_k;  ///< In the cluster.
  const Range chunks = plan.block_chunks[rank];
};

}  // namespace nybble::gemm
