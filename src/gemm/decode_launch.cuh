#pragma once

#include "gemm/decode_kernel.cuh"
#include "runtime/launch.cuh"

namespace nybble::gemm {

template <class T>
void launch_instance(const Params<DecodePlan>& params, Device device, Stream stream) {
  const DecodePlan& plan = params.plan;
  const LaunchShape shape{dim3(plan.clusters * plan.choice.split_k), kDecodeThreads,
                          plan.shared_bytes(), plan.choice.split_k};
  const auto launch = [&]<class Product>() {
    launch_kernel<decode_kernel<Product>>(shape, params, device, stream);
  };
  const Layout& layout = params.problem.weight.layout;
  if (!layout.is_dense()) return dispatch_product<T>(layout, plan.tokens, launch);
  if constexpr (!std::is_same_v<T, AnyFormat>) {
    dispatch<1, 2>(plan.token_tiles(), [&](auto token_tiles) {
      launch.template operator()<DenseProduct<T, decltype(token_tiles)::value>>();
    });
  }
}

}  // namespace nybble::gemm
