// Chooses among the GPU kernels.
#pragma once

#include <variant>
#include <vector>

#include "gemm/batch_plan.h"
#include "gemm/decode_plan.h"
#include "gemm/portable_plan.h"

namespace nybble::gemm {

using Plan = std::variant<DecodePlan, BatchPlan, PortablePlan>;

/// `gpu` as it looks to a call that may occupy `max_sms` of its SMs. 0 is all.
GpuInfo capped(const GpuInfo& gpu, int max_sms);

/// Every plan for a problem, cheapest first. There is always one.
std::vector<Plan> all_plans(const Layout& layout, int64_t m, const GpuInfo& gpu);

/// The first of those, found without allocating.
Plan best_plan(const Layout& layout, int64_t m, const GpuInfo& gpu);

std::ostream& operator<<(std::ostream& stream, const Plan& plan);

}  // namespace nybble::gemm
