#pragma once

#include "gemm/batch_kernel.cuh"
#include "runtime/dispatch.h"
#include "runtime/launch.cuh"

namespace nybble::gemm {

template <class T, Scheme kScheme, int kBits, int kSize>
void launch_patch(const Params<BatchPlan>& params, Device device, Stream stream) {
  const BatchPlan& plan = params.plan;
  const LaunchShape shape{dim3(plan.clusters * plan.choice.cluster()),
                          32 * (plan.choice.patch.crews * plan.choice.patch.warps + 4),
                          plan.shared_bytes, plan.choice.cluster()};
  const auto launch = [&]<Decoding kDecoding>() {
    launch_kernel<batch_kernel<BatchShape<T, kScheme, kBits, kDecoding, kSize>>>(shape, params,
                                                                                 device, stream);
  };
  const Layout& layout = params.problem.weight.layout;
  if constexpr (kBits < 16 && !is_in_cores(kScheme) &&
                kPatchSizes[kSize].suits(kScheme, kBits, true)) {
    if (layout.block_groups > 1) return launch.template operator()<Decoding::kSmallGroups>();
  }
  if constexpr (kPatchSizes[kSize].suits(kScheme, kBits, false)) {
    if constexpr (kBits < 16 && std::is_same_v<T, BFloat16>) {
      if (!layout.has_zeros) return launch.template operator()<Decoding::kSymmetric>();
    }
    launch.template operator()<Decoding::kGeneral>();
  }
}

template <class T, Scheme kScheme, int kBits>
void launch_batch(const Params<BatchPlan>& params, Device device, Stream stream) {
  const auto patch = std::find(kPatchSizes.begin(), kPatchSizes.end(), params.plan.choice.patch);
  dispatch_below<kPatchSizes.size()>(patch - kPatchSizes.begin(), [&](auto size) {
    launch_patch<T, kScheme, kBits, decltype(size)::value>(params, device, stream);
  });
}

template <class T>
void launch_instance(const Params<BatchPlan>& params, Device device, Stream stream) {
  dispatch<4, 8, 16>(params.problem.weight.layout.bits, [&](auto bits) {
    launch_batch<T, Scheme::kWeightOnly, decltype(bits)::value>(params, device, stream);
  });
}

template <Scheme kScheme>
void launch_byte_batch(const Params<BatchPlan>& params, Device device, Stream stream) {
  launch_batch<AnyFormat, kScheme, stored_bits(kScheme)>(params, device, stream);
}

}  // namespace nybble::gemm
