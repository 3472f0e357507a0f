#pragma once

#include "gemm/decode_kernel.cuh"
#include "runtime/launch.cuh"

namespace nybble::gemm {

template <class T>
void launch_instance(const Params<DecodePlan>& params, Device device, Stream stream) {
  const DecodePlan& plan = params.plan;
  const LaunchShape shape{dim3(plan.clusters * plan.choice.split_k), kDecodeThreads,
                          plan.shared_bytes(), plan.choice.split_k};
  dispatch_product<T>(params.problem.layout, plan.tokens, [&]<class Product>() {
    launch_kernel<decode_kernel<Product>>(shape, params, device, stream);
  });
}

}  // namespace nybble::gemm
