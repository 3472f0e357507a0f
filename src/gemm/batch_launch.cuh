#pragma once

#include "gemm/batch_kernel.cuh"
#include "runtime/dispatch.h"
#include "runtime/launch.cuh"

namespace nybble::gemm {

template <class T, int kBits, int kSize>
void launch_batch(const Params<BatchPlan>& params, Device device, Stream stream) {
  const BatchPlan& plan = params.plan;
  const LaunchShape shape{dim3(plan.clusters * plan.choice.split_k),
                          32 * (plan.choice.patch.warps + 4), plan.shared_bytes,
                          plan.choice.split_k};
  const auto launch = [&]<Decoding kDecoding>() {
    launch_kernel<batch_kernel<BatchShape<T, kBits, kDecoding, kSize>>>(shape, params, device,
                                                                        stream);
  };
  const Layout& layout = params.problem.weight.layout;
  if constexpr (kBits < 16 && kPatchSizes[kSize].suits(kBits, true)) {
    if (layout.block_groups > 1) return launch.template operator()<Decoding::kSmallGroups>();
  }
  if constexpr (kPatchSizes[kSize].suits(kBits, false)) {
    if constexpr (kBits < 16 && std::is_same_v<T, BFloat16>) {
      if (!layout.has_zeros) return launch.template operator()<Decoding::kSymmetric>();
    }
    launch.template operator()<Decoding::kGeneral>();
  }
}

template <class T>
void launch_instance(const Params<BatchPlan>& params, Device device, Stream stream) {
  const auto patch = std::find(kPatchSizes.begin(), kPatchSizes.end(), params.plan.choice.patch);
  dispatch<4, 8, 16>(params.problem.weight.layout.bits, [&](auto bits) {
    dispatch_below<kPatchSizes.size()>(patch - kPatchSizes.begin(), [&](auto size) {
      launch_batch<T, decltype(bits)::value, decltype(size)::value>(params, device, stream);
    });
  });
}

}  // namespace nybble::gemm
