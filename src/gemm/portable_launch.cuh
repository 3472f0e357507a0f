#pragma once

#include "gemm/portable_kernel.cuh"
#include "runtime/launch.cuh"

namespace nybble::gemm {

template <class T>
void launch_instance(const Params<PortablePlan>& params, Device device, Stream stream) {
  const LaunchShape shape{.grid = dim3(params.plan.blocks),
                          .threads = 32 * kTeamedWarps,
                          .shared_bytes = params.plan.shared_bytes(),
                          .overlaps = false};
  dispatch_product<T>(params.problem.weight.layout, params.plan.tokens, [&]<class Product>() {
    launch_kernel<portable_kernel<Product>>(shape, params, device, stream);
  });
}

}  // namespace nybble::gemm
