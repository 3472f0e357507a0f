#pragma once

#include "gemm/batch_kernel.cuh"
#include "runtime/dispatch.h"
#include "runtime/launch.cuh"

namespace nybble::gemm {

template <class T>
void launch_instance(const Params<BatchPlan>& params, Device device, Stream stream) {
  const BatchChoice& choice = params.plan.choice;
  const LaunchShape shape{dim3(params.plan.clusters * choice.split_k), kBatchThreads,
                          params.plan.shared_bytes, choice.split_k};
  dispatch<4, 8>(params.problem.layout.bits, [&](auto bits) {
    dispatch<false, true>(params.problem.layout.block_groups > 1, [&](auto small_groups) {
      dispatch<32, 64, 96, 128>(choice.tokens, [&](auto tokens) {
        dispatch<1, 2>(choice.warp_tiles, [&](auto warp_tiles) {
          using Shape = BatchShape<T, decltype(bits)::value, decltype(small_groups)::value != 0,
                                   decltype(tokens)::value, decltype(warp_tiles)::value>;
          launch_kernel<batch_kernel<Shape>>(shape, params, device, stream);
        });
      });
    });
  });
}

}  // namespace nybble::gemm
