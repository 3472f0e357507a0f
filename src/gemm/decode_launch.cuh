#pragma once

#include "gemm/decode_kernel.cuh"
#include "runtime/dispatch.h"
#include "runtime/launch.cuh"

namespace nybble::gemm {

template <class T>
void launch_instance(const Params<DecodePlan>& params, Device device, Stream stream) {
  const DecodePlan& plan = params.plan;
  const Layout& layout = params.problem.layout;
  const LaunchShape shape{dim3(plan.clusters * plan.choice.split_k), kDecodeThreads,
                          plan.shared_bytes(), plan.choice.split_k};
  dispatch<4, 8>(layout.bits, [&](auto bits) {
    dispatch<1, 2, 4>(layout.block_groups, [&](auto groups) {
      dispatch<1, 2>(plan.token_tiles(), [&](auto token_tiles) {
        using Product = BlockProduct<T, decltype(bits)::value, decltype(groups)::value,
                                     decltype(token_tiles)::value>;
        launch_dependent<decode_kernel<Product>>(shape, params, device, stream);
      });
    });
  });
}

}  // namespace nybble::gemm
