// Chooses among the GPU kernels.
#pragma once

#include <variant>
#include <vector>

#include "gemm/batch_plan.h"
#include "gemm/blas_plan.h"
#include "gemm/decode_plan.h"
#include "gemm/portable_plan.h"
#include "gemm/strip_plan.h"

namespace nybble::gemm {

using Plan = std::variant<DecodePlan, BatchPlan, PortablePlan, StripPlan, BlasPlan>;

/// `gpu` as it looks to a call that may occupy `max_sms` of its SMs. 0 is all.
GpuInfo capped(const GpuInfo& gpu, int max_sms);

/// Every plan for a problem, cheapest first. There is always one that needs no workspace.
std::vector<Plan> all_plans(const WeightForm& weight, int64_t m, const GpuInfo& gpu);

/// The first of those that has enough workspace, found without allocating.
Plan best_plan(const WeightForm& weight, int64_t m, const GpuInfo& gpu, int64_t workspace_bytes);

/// The best plan whose kernel applies `rms_norm` to x, if there is one.
std::optional<DecodePlan> best_norming_plan(const WeightForm& weight, int64_t m,
                                            const GpuInfo& gpu);

/// The workspace without which a plan cannot run.
int64_t needed_bytes(const Plan& plan);

/// The most workspace that any of nybble's own kernels needs for `m` tokens or fewer.
int64_t most_needed_bytes(const WeightForm& weight, int64_t m, const GpuInfo& gpu);

std::ostream& operator<<(std::ostream& stream, const Plan& plan);

}  // namespace nybble::gemm
