#include "gemm/blas_plan.h"

#include <algorithm>

namespace nybble::gemm {

// Fitted to timings on an H100.
std::optional<BlasPlan> make_blas_plan(const WeightForm& weight, int64_t m, const GpuInfo& gpu) {
  if (!gpu.has_blas || gpu.is_capped || !weight.suits_blas) return std::nullopt;
  const float weights = static_cast<float>(weight.n) * static_cast<float>(weight.k);
  const auto tokens = static_cast<float>(m);
  if (weight.layout.bits == 32) {
    return BlasPlan{
        3 + weights * std::max((m > 1 ? 8.4F : 4.4F) / kMemoryBytesPerUs, 2 * tokens / 50e6F)};
  }
  // Up to 64 tokens, nybble's own kernels are never slower where they can copy the weight.
  const float stream = weights * (m <= 64 && weight.is_direct ? 3 : 2.3F) / kMemoryBytesPerUs;
  const float flops_per_us = (weight.n | weight.k) % 8 == 0 ? 800e6F : 90e6F;
  return BlasPlan{3 + std::max(stream, weights * 2 * tokens / flops_per_us)};
}

}  // namespace nybble::gemm
