#include "gemm/call.h"

#include <algorithm>

#include "gemm/cpu.h"
#include "gemm/launch.h"
#include "gemm/padded_out.h"
#include "gemm/x_quantizer.h"
#include "layers/vector.h"
#include "runtime/blas.h"

namespace nybble::gemm {
namespace {

constexpr Checker kCheck("linear");
// With any less, cuBLASLt has slower fp32 kernels.
constexpr int64_t kMaxWorkspaceBytes = 32 << 20;
constexpr int64_t kMaxQuantizedBytes = 256 << 20;
constexpr int kScaleRoom = 16;  // For a token's scale. It keeps what follows aligned.

void check_tuning(const LinearTuning& tuning, size_t plans) {
  kCheck.that(tuning.plan >= -1 && tuning.plan < static_cast<int>(plans), "plan is ", tuning.plan,
              ", but must be -1 or an index below ", plans);
}

void check_max_sms(int max_sms) {
  kCheck.that(max_sms >= 0, "max_sms is ", max_sms, ", but must be at least 0");
}

[[maybe_unused]] inline GpuInfo gpu_for(const WeightOperand& weight, int max_sms,
                                        bool is_invariant = false) {
  GpuInfo gpu = capped(gpu_info(weight.device), max_sms);
  gpu.has_blas = weight.suits_blas && !is_invariant && has_blas();
  gpu.is_invariant = is_invariant;
  return gpu;
}

int64_t workspace_limit(const Problem& problem) {
  return kMaxWorkspaceBytes + (problem.weight.layout.takes_bytes() ? kMaxQuantizedBytes : 0);
}

// The workspace for one token of x, if it is quantized there, or better gathered there than read
// where it is.
int64_t staged_row_bytes(const Problem& problem) {
  const Activations& x = problem.x;
  const WeightOperand& weight = problem.weight;
  const DType dtype = weight.x_dtype();
  if (x.is_direct && x.rows.dtype == dtype) return 0;
  if (weight.layout.takes_bytes()) return round_up(x.k, 16) + kScaleRoom;
  return weight.device.is_cuda() && dtype != DType::kFloat32 ? round_up(x.k, 8) * int64_t{2} : 0;
}

// How many tokens are staged at a time, if any. Kernels can gather 16-bit x themselves, but then
// every block does, and slowly. With room for whole patches of tokens, it is gathered once.
int64_t staged_rows(const Problem& problem, int64_t room, bool all_or_none) {
  const int64_t row_bytes = staged_row_bytes(problem);
  if (row_bytes == 0) return 0;
  const int64_t fit = std::min(problem.m, room / row_bytes);
  if (fit == problem.m) return fit;
  const int64_t whole = all_or_none ? 0 : fit - fit % kMaxBatchTokens;
  if (whole > 0 || !problem.weight.layout.takes_bytes()) return whole;
  const int64_t least = row_bytes * (all_or_none ? problem.m : 1);
  kCheck.that(room >= least, "workspace has ", room,
              " bytes for x in 8 bits, but must have at least ", least);
  return fit;
}

// Calls `multiply(part, rest of the workspace)` for so many tokens at a time. `gpu` is null on the
// CPU.
template <class Multiply>
void run_staged(const Problem& problem, int64_t rows, std::span<char> workspace, const GpuInfo* gpu,
                Stream stream, const Multiply& multiply) {
  const WeightOperand& weight = problem.weight;
  const int64_t row_bytes = staged_row_bytes(problem);
  const bool takes_bytes = weight.layout.takes_bytes();
  const Rows staged{workspace.data(), takes_bytes ? row_bytes - kScaleRoom : row_bytes / 2,
                    weight.x_dtype()};
  for (int64_t first = 0; first < problem.m; first += rows) {
    Problem part = problem.rows(first, std::min(rows, problem.m - first));
    if (takes_bytes) {
      XScale& scale = part.epilogue.scaling.x;
      if (problem.finds_scales) scale.rows = {staged.address(part.m, 0), 1, DType::kFloat32};
      XQuantizer{part.x, part.m, staged, scale, problem.finds_scales}.run(gpu, weight.device,
                                                                          stream);
    } else if constexpr (kBuiltWithCuda) {
      launch_gather(part.x, part.m, staged, *gpu, weight.device, stream);
    }
    const int k =
        takes_bytes || weight.layout.is_dense() ? part.x.k : static_cast<int>(staged.stride);
    part.x = {staged, k, k, nullptr, true};
    multiply(part, workspace.subspan(part.m * row_bytes));
  }
}

#if NYBBLE_WITH_CUDA
// One call on a GPU. The workspace holds the tokens that were staged, then what the plan needs.
class GpuCall {
 public:
  GpuCall(const Problem& problem, const LinearTuning& tuning, std::span<char> workspace,
          Stream stream)
      : problem_(problem),
        gpu_(gpu_for(problem.weight, tuning.max_sms, tuning.batch_invariant)),
        stream_(stream),
        workspace_(workspace) {
    if (tuning.plan != -1) force(tuning);
  }

  void run() {
    const PaddedOut padded(problem_, gpu_, workspace_, staged_row_bytes(problem_), stream_);
    if (forced_ || !padded.pays()) return run_in_place();
    padded.run([&](const Problem& part, std::span<char> rest) {
      GpuCall call = *this;
      call.problem_ = part;
      call.workspace_ = rest;
      call.gpu_.has_blas = false;
      call.run_in_place();
    });
  }

 private:
  void run_in_place() {
    const Plan plan = forced_ ? *forced_ : plan_for(problem_.m, workspace_);
    if (!std::holds_alternative<BlasPlan>(plan)) return run_kernels(plan);
    const int64_t done = run_blas(problem_, workspace_, stream_);
    if (done == problem_.m) return;
    problem_ = problem_.rows(done, problem_.m - done);
    gpu_.has_blas = false;
    forced_.reset();
    run_kernels(plan_for(problem_.m, workspace_));
  }

  void force(const LinearTuning& tuning) {
    const auto plans = all_plans(problem_.weight, problem_.m, gpu_);
    check_tuning(tuning, plans.size());
    forced_ = plans[tuning.plan];
    kCheck.that(needed_bytes(*forced_) <= std::ssize(workspace_), "workspace has ",
                workspace_.size(), " bytes, but plan ", tuning.plan, " needs ",
                needed_bytes(*forced_));
  }

  Plan plan_for(int64_t m, std::span<char> workspace) const {
    return best_plan(problem_.weight, m, gpu_, std::ssize(workspace));
  }

  void run_kernels(const Plan& plan) {
    const int64_t room = std::ssize(workspace_) - (forced_ ? needed_bytes(plan) : 0);
    const int64_t rows = staged_rows(problem_, room, forced_.has_value());
    if (rows == 0) return launch(plan, problem_, workspace_.data(), false, stream_);
    gpu_.has_blas = false;
    run_staged(
        problem_, rows, workspace_, &gpu_, stream_, [&](const Problem& part, std::span<char> rest) {
          const bool fits = part.m == problem_.m && needed_bytes(plan) <= std::ssize(rest);
          launch(fits ? plan : plan_for(part.m, rest), part, rest.data(), part.m > 2, stream_);
        });
  }

  Problem problem_;
  GpuInfo gpu_;
  Stream stream_;
  std::span<char> workspace_;
  std::optional<Plan> forced_;
};
#endif

void run_cpu_call(const Problem& problem, std::span<char> workspace) {
  const int64_t rows = staged_rows(problem, std::ssize(workspace), false);
  if (rows == 0) return run_on_cpu(problem);
  run_staged(problem, rows, workspace, nullptr, nullptr,
             [](const Problem& part, std::span<char> /*rest*/) { run_on_cpu(part); });
}

}  // namespace

void run(const Problem& problem, const LinearTuning& tuning, std::span<char> workspace,
         [[maybe_unused]] Stream stream) {
  check_max_sms(tuning.max_sms);
  kCheck.that(tuning.plan == -1 || !tuning.batch_invariant,
              "plan and batch_invariant exclude each other");
  if (problem.m == 0) return;
  workspace = workspace.first(std::min(std::ssize(workspace), workspace_limit(problem)));
#if NYBBLE_WITH_CUDA
  if (problem.weight.device.is_cuda()) return GpuCall(problem, tuning, workspace, stream).run();
#endif
  check_tuning(tuning, 1);
  run_cpu_call(problem, workspace);
}

bool run_with_norm([[maybe_unused]] const Problem& problem, [[maybe_unused]] const InputNorm& norm,
                   [[maybe_unused]] const LinearTuning& tuning, [[maybe_unused]] Stream stream) {
  if constexpr (kBuiltWithCuda) {
    const WeightOperand& weight = problem.weight;
    if (!weight.device.is_cuda() || !problem.x.is_direct ||
        !layers::has_vector_rows({norm.weight}) || tuning.plan != -1 || tuning.max_sms != 0 ||
        tuning.batch_invariant)
      return false;
    if (const auto plan = best_norming_plan(weight, problem.m, gpu_info(weight.device))) {
      Problem normed = problem;
      normed.x.norm = norm.weight.data;
      normed.x.epsilon = norm.epsilon;
      launch(*plan, normed, nullptr, false, stream);
      return true;
    }
  }
  return false;
}

int64_t staging_bytes(const Problem& problem) {
  return std::min(problem.m * staged_row_bytes(problem), workspace_limit(problem));
}

int64_t workspace_bytes(const Problem& problem) {
  int64_t bytes = staging_bytes(problem);
  if constexpr (kBuiltWithCuda) {
    if (problem.weight.device.is_cuda()) {
      const GpuInfo gpu = gpu_for(problem.weight, 0);
      bytes +=
          gpu.has_blas ? kMaxWorkspaceBytes : most_needed_bytes(problem.weight, problem.m, gpu);
      bytes += PaddedOut::most_bytes(problem, gpu);
    }
  }
  return std::min(bytes, workspace_limit(problem));
}

std::vector<std::string> describe_plans([[maybe_unused]] const WeightOperand& weight, int64_t m,
                                        int max_sms) {
  check_max_sms(max_sms);
  kCheck.that(m >= 1 && m <= kMaxTokens, "m is ", m, ", but must be from 1 to ", kMaxTokens);
  if constexpr (kBuiltWithCuda) {
    if (weight.device.is_cuda()) {
      std::vector<std::string> texts;
      for (const Plan& plan : all_plans(weight, m, gpu_for(weight, max_sms)))
        texts.push_back(concat(plan));
      return texts;
    }
  }
  return {"cpu"};
}

}  // namespace nybble::gemm
