#include "gemm/plan.h"

#include <algorithm>

namespace nybble::gemm {
namespace {

float cost_of(const Plan& plan) {
  return std::visit([](const auto& chosen) { return chosen.cost; }, plan);
}

template <class Visit>
void for_each_plan(const Layout& layout, int64_t m, const GpuInfo& gpu, const Visit& visit) {
  if (gpu.backend == Backend::kPortable) {
    for (const int team_warps : {1, 2, 4, 8}) {
      if (const auto plan = make_portable_plan(team_warps, layout, m, gpu)) visit(*plan);
    }
    return;
  }

  bool found = false;
  for (const int split_k : {1, 2, 8}) {
    if (m > kTeamedTokens || (split_k > 2 && layout.tiles > gpu.sms)) break;  // Pairs fill the GPU.
    for (const int team_warps : {1, 2, 4, 8}) {
      const auto plan = make_decode_plan({split_k, team_warps}, layout, m, gpu);
      if (plan) visit(*plan);
      found = found || plan;
    }
  }
  if (found) return;

  for (const int tokens : kBatchTokenChoices) {
    for (const int warp_tiles : {1, 2}) {
      for (int split_k = 1; split_k <= kMaxCluster; ++split_k) {
        if (const auto plan = make_batch_plan({tokens, warp_tiles, split_k}, layout, m, gpu))
          visit(*plan);
      }
    }
    if (tokens >= m) break;
  }
}

}  // namespace

GpuInfo capped(const GpuInfo& gpu, int max_sms) {
  if (max_sms == 0 || max_sms >= gpu.sms) return gpu;
  GpuInfo smaller = gpu;
  smaller.sms = max_sms;
  smaller.is_capped = true;
  for (int size = 1; size <= kMaxCluster; ++size) {
    smaller.clusters[size] = std::min(gpu.clusters[size], max_sms / size);
  }
  return smaller;
}

std::vector<Plan> all_plans(const Layout& layout, int64_t m, const GpuInfo& gpu) {
  std::vector<Plan> plans;
  for_each_plan(layout, m, gpu, [&](const auto& plan) { plans.emplace_back(plan); });
  std::stable_sort(plans.begin(), plans.end(),
                   [](const Plan& a, const Plan& b) { return cost_of(a) < cost_of(b); });
  return plans;
}

Plan best_plan(const Layout& layout, int64_t m, const GpuInfo& gpu) {
  std::optional<Plan> best;
  for_each_plan(layout, m, gpu, [&](const auto& plan) {
    if (!best || plan.cost < cost_of(*best)) best = plan;
  });
  return best.value();
}

std::ostream& operator<<(std::ostream& stream, const Plan& plan) {
  std::visit([&](const auto& chosen) { chosen.print(stream); }, plan);
  return stream;
}

}  // namespace nybble::gemm
