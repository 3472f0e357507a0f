// One block's share of a decode GEMM.
#pragma once

#include "gemm/params.h"
#include "ptx/shared.cuh"

namespace nybble::gemm {

struct DecodeBlock {
  __device__ DecodeBlock(const Params<DecodePlan>& params, const void* shared_memory)
      : params(params), shared(ptx::shared_address(shared_memory)) {
    tiles.count = ptx::warp_uniform(tiles.count);
  }

  /// A barrier that completes once the previous kernel has ended, and x has been asked for.
  __device__ ptx::SharedAddress started() const { return shared; }

  /// A word that may be written and is never read.
  __device__ ptx::SharedAddress sink() const { return shared + sizeof(uint64_t); }

  const Params<DecodePlan>& params;
  const ptx::SharedAddress shared;
  const Problem& problem = params.problem;
  const DecodePlan& plan = params.plan;

  const unsigned lane = threadIdx.x % 32;
  const int rank = blockIdx.x & (plan.choice.split_k - 1);  ///< In the cluster.
  Range tiles = plan.cluster_tiles[blockIdx.x >> plan.log2_split_k];
  const Range chunks = plan.block_chunks[rank];
};

}  // namespace nybble::gemm
