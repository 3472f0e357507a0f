#include "nybble/linear.h"

#include <algorithm>

#include "gemm/cpu.h"
#include "gemm/launch.h"
#include "runtime/blas.h"
#include "runtime/check.h"

namespace nybble {
namespace {

constexpr Checker kCheck("linear");
// With any less, cuBLASLt has slower fp32 kernels.
constexpr int64_t kMaxWorkspaceBytes = 32 << 20;

void check_tuning(const LinearTuning& tuning, size_t plans) {
  kCheck.that(tuning.plan >= -1 && tuning.plan < static_cast<int>(plans), "plan is ", tuning.plan,
              ", but must be -1 or an index below ", plans);
}

void check_max_sms(int max_sms) {
  kCheck.that(max_sms >= 0, "max_sms is ", max_sms, ", but must be at least 0");
}

[[maybe_unused]] GpuInfo gpu_for(const gemm::WeightOperand& weight, int max_sms) {
  GpuInfo gpu = gemm::capped(gpu_info(weight.device), max_sms);
  gpu.has_blas = weight.suits_blas && has_blas();
  return gpu;
}

// The workspace for one token of x, if it is better gathered there than read where it is.
int64_t staged_row_bytes(const gemm::Problem& problem) {
  const bool stages = !problem.x.is_direct && problem.weight.dtype != DType::kFloat32;
  return stages ? round_up(problem.x.k, 8) * int64_t{2} : 0;
}

// One call on a GPU. The workspace holds the tokens that were gathered, then what the plan needs.
class GpuCall {
 public:
  GpuCall(const gemm::Problem& problem, const LinearOptions& options, Stream stream)
      : problem_(problem), gpu_(gpu_for(problem.weight, options.tuning.max_sms)), stream_(stream) {
    workspace_ = bytes_of(options.workspace);
    workspace_ = workspace_.first(std::min<size_t>(workspace_.size(), kMaxWorkspaceBytes));
    if (options.tuning.plan != -1) force(options.tuning);
  }

  void run() {
    const gemm::Plan plan = forced_ ? *forced_ : best_plan(problem_.m, std::ssize(workspace_));
    if (!std::holds_alternative<gemm::BlasPlan>(plan)) return run_kernels(plan);
    const int64_t done = gemm::run_blas(problem_, workspace_, stream_);
    if (done == problem_.m) return;
    problem_ = problem_.rows(done, problem_.m - done);
    gpu_.has_blas = false;
    forced_.reset();
    run_kernels(best_plan(problem_.m, std::ssize(workspace_)));
  }

 private:
  void force(const LinearTuning& tuning) {
    const auto plans = gemm::all_plans(problem_.weight, problem_.m, gpu_);
    check_tuning(tuning, plans.size());
    forced_ = plans[tuning.plan];
    kCheck.that(gemm::needed_bytes(*forced_) <= std::ssize(workspace_), "workspace has ",
                workspace_.size(), " bytes, but plan ", tuning.plan, " needs ",
                gemm::needed_bytes(*forced_));
  }

  gemm::Plan best_plan(int64_t m, int64_t workspace_bytes) const {
    return gemm::best_plan(problem_.weight, m, gpu_, workspace_bytes);
  }

  // Kernels can gather x themselves, but then every block does, and slowly. With room for whole
  // patches of tokens, it is gathered once.
  void run_kernels(const gemm::Plan& plan) {
    const int64_t m = problem_.m;
    const int64_t row_bytes = staged_row_bytes(problem_);
    const int64_t room = std::ssize(workspace_) - (forced_ ? gemm::needed_bytes(plan) : 0);
    int64_t rows = row_bytes > 0 ? std::min(m, room / row_bytes) : 0;
    if (rows < m) rows = forced_ ? 0 : rows - rows % gemm::kMaxBatchTokens;
    if (rows == 0) return gemm::launch(plan, problem_, workspace_.data(), false, stream_);

    const gemm::Rows staged{workspace_.data(), row_bytes / 2};
    const auto cols = static_cast<int>(staged.stride);
    gpu_.has_blas = false;
    for (int64_t first = 0; first < m; first += rows) {
      gemm::Problem part = problem_.rows(first, std::min(rows, m - first));
      const auto rest = workspace_.subspan(part.m * row_bytes);
      gemm::launch_gather(part.x, part.m, staged, gpu_, part.weight.device, stream_);
      part.x = {staged, cols, part.weight.layout.is_dense() ? part.x.k : cols, nullptr, true};
      const bool fits = part.m == m && gemm::needed_bytes(plan) <= std::ssize(rest);
      gemm::launch(fits ? plan : best_plan(part.m, std::ssize(rest)), part, rest.data(), part.m > 2,
                   stream_);
    }
  }

  gemm::Problem problem_;
  GpuInfo gpu_;
  Stream stream_;
  std::span<char> workspace_;
  std::optional<gemm::Plan> forced_;
};

}  // namespace

void linear(const TensorView& x, const LinearWeight& weight, const MutableTensorView& out,
            const LinearOptions& options, Stream stream) {
  const gemm::Problem problem = gemm::make_problem(x, weight, out, options);
  check_max_sms(options.tuning.max_sms);
  if (problem.m == 0) return;
  if constexpr (kBuiltWithCuda) {
    if (problem.weight.device.is_cuda()) return GpuCall(problem, options, stream).run();
  }
  check_tuning(options.tuning, 1);
  problem.weight.layout.is_dense() ? gemm::run_dense_on_cpu(problem) : gemm::run_on_cpu(problem);
}

int64_t linear_workspace_bytes(const TensorView& x, const LinearWeight& weight) {
  const gemm::Problem problem = gemm::make_product(x, weight);
  if constexpr (kBuiltWithCuda) {
    if (!x.device.is_cuda()) return 0;
    const GpuInfo gpu = gpu_for(problem.weight, 0);
    if (gpu.has_blas) return kMaxWorkspaceBytes;
    return std::min(problem.m * staged_row_bytes(problem) +
                        gemm::most_needed_bytes(problem.weight, problem.m, gpu),
                    kMaxWorkspaceBytes);
  }
  return 0;
}

std::vector<std::string> linear_plans(int64_t m, const LinearWeight& weight, int max_sms) {
  const gemm::WeightOperand operand = gemm::make_weight(weight);
  check_max_sms(max_sms);
  kCheck.that(m >= 1 && m <= kMaxTokens, "m is ", m, ", but must be from 1 to ", kMaxTokens);
  if constexpr (kBuiltWithCuda) {
    if (operand.device.is_cuda()) {
      std::vector<std::string> texts;
      for (const gemm::Plan& plan : gemm::all_plans(operand, m, gpu_for(operand, max_sms)))
        texts.push_back(concat(plan));
      return texts;
    }
  }
  return {"cpu"};
}

}  // namespace nybble
