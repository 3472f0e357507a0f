#include "gemm/plan.h"

#include <algorithm>

namespace nybble::gemm {
namespace {

float cost_of(const Plan& plan) {
  return std::visit([](const auto& chosen) { return chosen.cost; }, plan);
}

bool suits_hopper_kernels(const WeightForm& weight, const GpuInfo& gpu) {
  return gpu.backend == Backend::kHopper && weight.is_direct && weight.layout.bits <= 16;
}

template <class Visit>
void for_each_decode_choice(const Layout& layout, int64_t m, const GpuInfo& gpu,
                            const Visit& visit) {
  for (const int split_k : {1, 2, 8}) {
    if (m > kTeamedTokens || gpu.is_invariant || (split_k > 2 && layout.tiles > gpu.sms))
      break;  // Pairs fill the GPU.
    for (const int team_warps : {1, 2, 4, 8}) visit(DecodeChoice{split_k, team_warps});
  }
}

template <class Visit>
void for_each_hopper_plan(const WeightForm& weight, int64_t m, const GpuInfo& gpu,
                          const Visit& visit) {
  const Layout& layout = weight.layout;
  bool found = false;
  for_each_decode_choice(layout, m, gpu, [&](DecodeChoice choice) {
    found |= visit(make_decode_plan(choice, layout, m, gpu));
  });
  if (found) return;

  int tokens = 0;
  for (const PatchSize patch : kPatchSizes) {
    if (!patch.suits(layout.scheme, layout.bits, layout.block_groups > 1)) continue;
    if (patch.tokens > tokens && tokens >= m) break;
    tokens = patch.tokens;
    if ((layout.takes_bytes() ? 8 : 4) * tokens <
        std::min<int64_t>(m, layout.takes_bytes() ? 1024 : 512))
      continue;  // Weights would be decoded too often.
    for (int split_k = 2; split_k <= kMaxCluster && !gpu.is_invariant; ++split_k) {
      if (!visit(make_batch_plan({patch, split_k}, weight, m, gpu))) break;
    }
    for (const Sharing sharing : {Sharing::kNone, Sharing::kX, Sharing::kWeights}) {
      for (int helpers = 0; helpers <= (m > kTeamedTokens && !gpu.is_invariant ? kMaxHelpers : 0);
           ++helpers) {
        if (!visit(make_batch_plan({patch, 1, helpers, sharing}, weight, m, gpu))) break;
      }
    }
  }
}

template <class Take>
void for_each_plan(const WeightForm& weight, int64_t m, const GpuInfo& gpu, const Take& take) {
  const auto visit = [&](const auto& plan) {
    if (plan) take(*plan);
    return plan.has_value();
  };
  if (suits_hopper_kernels(weight, gpu)) {
    for_each_hopper_plan(weight, m, gpu, visit);
  } else if (weight.layout.is_dense()) {
    take(make_strip_plan(weight, m, gpu));
  } else if (gpu.is_invariant) {
    visit(make_portable_plan(kTeamedWarps, weight.layout, m, gpu));  // One team takes all of k.
  } else {
    for (const int team_warps : {1, 2, 4, 8})
      visit(make_portable_plan(team_warps, weight.layout, m, gpu));
    visit(make_wide_plan(weight.layout, m, gpu));
  }
  visit(make_blas_plan(weight, m, gpu));
}

}  // namespace

GpuInfo capped(const GpuInfo& gpu, int max_sms) {
  if (max_sms == 0 || max_sms >= gpu.sms) return gpu;
  GpuInfo fewer = gpu;
  fewer.sms = max_sms;
  fewer.is_capped = true;
  for (int size = 1; size <= kMaxCluster; ++size) {
    fewer.clusters[size] = std::min(gpu.clusters[size], max_sms / size);
  }
  return fewer;
}

std::vector<Plan> all_plans(const WeightForm& weight, int64_t m, const GpuInfo& gpu) {
  std::vector<Plan> plans;
  for_each_plan(weight, m, gpu, [&](const auto& plan) { plans.emplace_back(plan); });
  std::ranges::stable_sort(plans, {}, cost_of);
  return plans;
}

Plan best_plan(const WeightForm& weight, int64_t m, const GpuInfo& gpu, int64_t workspace_bytes) {
  std::optional<Plan> best;
  for_each_plan(weight, m, gpu, [&](const auto& plan) {
    if ((!best || plan.cost < cost_of(*best)) && needed_bytes(plan) <= workspace_bytes) best = plan;
  });
  return best.value();
}

std::optional<DecodePlan> best_norming_plan(const WeightForm& weight, int64_t m,
                                            const GpuInfo& gpu) {
  std::optional<DecodePlan> best;
  if (!suits_hopper_kernels(weight, gpu) || weight.layout.takes_bytes() || m == 0) return best;
  for_each_decode_choice(weight.layout, m, gpu, [&](DecodeChoice choice) {
    choice.norms = true;
    const auto plan = make_decode_plan(choice, weight.layout, m, gpu);
    if (plan && (!best || plan->cost < best->cost)) best = plan;
  });
  return best;
}

int64_t needed_bytes(const Plan& plan) {
  const auto* batch = std::get_if<BatchPlan>(&plan);
  return batch != nullptr ? batch->workspace_bytes() : 0;
}

int64_t most_needed_bytes(const WeightForm& weight, int64_t m, const GpuInfo& gpu) {
  return suits_hopper_kernels(weight, gpu) && m > kTeamedTokens
             ? batch_workspace_bytes(weight.layout, m, gpu)
             : 0;
}

std::ostream& operator<<(std::ostream& stream, const Plan& plan) {
  std::visit([&](const auto& chosen) { chosen.print(stream); }, plan);
  return stream;
}

}  // namespace nybble::gemm
