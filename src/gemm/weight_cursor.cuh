// Copies a run of tiles to shared memory, chunk after chunk.
#pragma once

#include "gemm/problem.h"
#include "ptx/copy.cuh"
#include "ptx/sync.cuh"

namespace nybble::gemm {

/// Used by a whole warp.
class WeightCursor {
 public:
  __device__ WeightCursor(const Problem& problem, Range tiles, int first_chunk, int chunk_step,
                          bool read_once)
      : codes_(problem.weight + problem.layout.codes_at(first_chunk, tiles.first)),
        params_(problem.weight + problem.layout.params_at(first_chunk, tiles.first)),
        code_bytes_(ptx::warp_uniform(tiles.count * problem.layout.code_bytes())),
        param_bytes_(ptx::warp_uniform(tiles.count * problem.layout.param_bytes())),
        code_step_(ptx::warp_uniform(problem.layout.codes_at(chunk_step, 0))),
        param_step_(ptx::warp_uniform(problem.layout.params_at(chunk_step, 0) -
                                      problem.layout.params_at(0, 0))),
        policy_(ptx::l2_policy(read_once)) {}

  __device__ int code_bytes() const { return code_bytes_; }

  /// Copies the next chunk, as one arrival on `barrier`.
  __device__ void copy(ptx::SharedAddress codes, ptx::SharedAddress params,
                       ptx::SharedAddress barrier) {
    if (ptx::elect_one()) {
      ptx::mbarrier_expect(barrier, code_bytes_ + param_bytes_);
      ptx::cp_async_bulk(codes, codes_, code_bytes_, barrier, policy_);
      ptx::cp_async_bulk(params, params_, param_bytes_, barrier, policy_);
    }
    codes_ += code_step_;
    params_ += param_step_;
  }

 private:
  const uint8_t* codes_;
  const uint8_t* params_;
  int code_bytes_;
  int param_bytes_;
  uint64_t code_step_;
  uint64_t param_step_;
  uint64_t policy_;
};

}  // namespace nybble::gemm
