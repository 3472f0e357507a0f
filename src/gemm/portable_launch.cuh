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
  if (!params.plan.is_wide()) return dispatch_product<T>(layout, params.plan.tokens, launch);
  if constexpr (std::is_same_v<T, AnyFormat>) {
    dispatch_byte_product<PortablePlan::kWideTokenTiles>(
        layout, [&]<class Product>() { launch.template operator()<WideByteProduct<Product>>(); });
  } else {
    dispatch<4, 8>(layout.bits, [&](auto bits) {
      launch.template operator()<WideProduct<T, decltype(bits)::value>>();
    });
  }
}

}  // namespace nybble::gemm
