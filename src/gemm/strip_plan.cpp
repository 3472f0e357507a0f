#include "gemm/strip_plan.h"

#include <algorithm>

namespace nybble::gemm {

StripPlan make_strip_plan(const WeightForm& weight, int64_t m, const GpuInfo& gpu) {
  StripPlan plan;
  const bool has_room = StripPlan::kMaxWarps * StripPlan::kWarpBytes + kReservedSharedBytes <=
                        gpu.shared_bytes_per_sm;
  plan.warps = has_room ? StripPlan::kMaxWarps : StripPlan::kMaxWarps / 2;
  plan.token_ranges = static_cast<int>(ceil_div(m, StripPlan::kTokens));
  plan.patches = int64_t{plan.token_ranges} * ceil_div(weight.n, StripPlan::kRows);
  const int64_t waves = ceil_div<int64_t>(plan.patches, gpu.sms);
  plan.blocks = static_cast<int>(ceil_div(plan.patches, waves));
  const int row_bytes = weight.k * (weight.layout.bits / 8);
  plan.steps = ceil_div(row_bytes, plan.warps * kSlabRowBytes);
  plan.overlaps = gpu.backend == Backend::kHopper;

  // What reaches one SM in a microsecond, measured on an H100.
  const float bytes_per_us = weight.is_direct ? 27e3F : weight.layout.bits == 32 ? 18e3F : 9e3F;
  const auto rows = static_cast<float>(StripPlan::kRows + std::min<int64_t>(m, StripPlan::kTokens));
  const float copying =
      static_cast<float>(waves) * rows * static_cast<float>(row_bytes) / bytes_per_us;
  const float stream =
      static_cast<float>(weight.n) * static_cast<float>(row_bytes) / kMemoryBytesPerUs;
  plan.cost = 3 + std::max(1.05F * stream, copying);
  return plan;
}

void StripPlan::print(std::ostream& stream) const {
  stream << "strip blocks=" << blocks << " warps=" << warps;
}

}  // namespace nybble::gemm
