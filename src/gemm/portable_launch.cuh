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
  const Layout& layout = params.problem.weight.layout;
  const auto launch = [&]<class Product>() {
    launch_kernel<portable_kernel<Product>>(shape, params, device, stream);
  };
  if constexpr (!std::is_same_v<T, AnyFormat>) {
    if (params.plan.is_wide()) {
      return dispatch<4, 8>(layout.bits, [&](auto bits) {
        launch.template operator()<WideProduct<T, decltype(bits)::value>>();
      });
    }
  }
  dispatch_product<T>(layout, params.plan.tokens, launch);
}

}  // namespace nybble::gemm
