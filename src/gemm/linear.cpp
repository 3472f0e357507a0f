#include "nybble/linear.h"

#include <algorithm>

#include "formats/validate.h"
#include "gemm/cpu.h"
#include "gemm/launch.h"
#include "gemm/plan.h"

namespace nybble {
namespace {

constexpr Checker kCheck("linear");
constexpr int64_t kMaxWorkspaceBytes = 32'000'000;

void check_tuning(const LinearTuning& tuning, size_t plans) {
  kCheck.that(tuning.plan >= -1 && tuning.plan < static_cast<int>(plans), "plan is ", tuning.plan,
              ", but must be -1 or an index below ", plans);
}

void check_max_sms(int max_sms) {
  kCheck.that(max_sms >= 0, "max_sms is ", max_sms, ", but must be at least 0");
}

gemm::Plan choose_plan(const gemm::Problem& problem, const LinearTuning& tuning,
                       const GpuInfo& gpu) {
  if (tuning.plan == -1) return gemm::best_plan(problem.layout, problem.m, gpu);
  const auto plans = gemm::all_plans(problem.layout, problem.m, gpu);
  check_tuning(tuning, plans.size());
  return plans[tuning.plan];
}

int64_t staged_row_bytes(const gemm::Activations& x) { return round_up(x.k, 8) * int64_t{2}; }

[[maybe_unused]] void run_on_gpu(const gemm::Problem& problem, const LinearOptions& options,
                                 Device device, Stream stream) {
  const GpuInfo gpu = gemm::capped(gpu_info(device), options.tuning.max_sms);
  const gemm::Plan plan = choose_plan(problem, options.tuning, gpu);

  // Kernels can gather x themselves, but then every block does, and slowly. With room for whole
  // blocks of tokens, it is gathered once. The plan stays the same, and so do the bits.
  const int64_t row_bytes = staged_row_bytes(problem.x);
  int64_t rows = options.workspace ? options.workspace->shape[0] / row_bytes : 0;
  if (rows < problem.m) rows -= rows % gemm::kMaxBatchTokens;
  if (problem.x.is_direct() || rows == 0) return gemm::launch(plan, problem, device, stream);

  const gemm::Rows staged{static_cast<uint16_t*>(options.workspace->data), row_bytes / 2};
  for (int64_t first = 0; first < problem.m; first += rows) {
    gemm::Problem part = problem.rows(first, std::min(rows, problem.m - first));
    gemm::launch_gather(part.x, part.m, staged, gpu, device, stream);
    part.x = {staged, static_cast<int>(staged.stride), static_cast<int>(staged.stride)};
    gemm::launch(plan, part, device, stream);
  }
}

}  // namespace

void linear(const TensorView& x, const Weight& weight, const MutableTensorView& out,
            const LinearOptions& options, Stream stream) {
  const gemm::Problem problem = gemm::make_problem(x, weight, out, options);
  check_max_sms(options.tuning.max_sms);
  if (problem.m == 0) return;
  if constexpr (kBuiltWithCuda) {
    if (weight.device.is_cuda()) return run_on_gpu(problem, options, weight.device, stream);
  }
  check_tuning(options.tuning, 1);
  gemm::run_on_cpu(problem);
}

int64_t linear_workspace_bytes(const TensorView& x, const Weight& weight) {
  const gemm::Activations activations = gemm::make_activations(x, weight);
  if (!weight.device.is_cuda() || activations.is_direct()) return 0;
  return std::min(x.shape[0] * staged_row_bytes(activations), kMaxWorkspaceBytes);
}

std::vector<std::string> linear_plans(int64_t m, const Weight& weight, int max_sms) {
  validate(kCheck, weight);
  check_max_sms(max_sms);
  kCheck.that(m >= 1 && m <= kMaxTokens, "m is ", m, ", but must be from 1 to ", kMaxTokens);
  if constexpr (kBuiltWithCuda) {
    if (weight.device.is_cuda()) {
      std::vector<std::string> texts;
      const GpuInfo gpu = gemm::capped(gpu_info(weight.device), max_sms);
      for (const gemm::Plan& plan : gemm::all_plans(Layout::of(weight.spec), m, gpu)) {
        texts.push_back(concat(plan));
      }
      return texts;
    }
  }
  return {"cpu"};
}

}  // namespace nybble
