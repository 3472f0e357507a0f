#include "nybble/linear.h"

#include "gemm/call.h"
#include "nybble/decoder.h"

namespace nybble {

void linear(const TensorView& x, const LinearWeight& weight, const MutableTensorView& out,
            const LinearOptions& options, Stream stream) {
  const gemm::Problem problem = gemm::make_problem(x, weight, out, options);
  const std::span<char> workspace = bytes_of(options.workspace);
  if (!options.norm) return gemm::run(problem, options.tuning, workspace, stream);
  if (gemm::run_with_norm(problem, *options.norm, options.tuning, stream)) return;
  const auto& [norm, epsilon, scratch] = *options.norm;
  gemm::Problem normed = problem;
  normed.x = gemm::make_product(scratch, weight).x;
  rms_norm(x, norm, epsilon, scratch, std::nullopt, stream);
  gemm::run(normed, options.tuning, workspace, stream);
}

int64_t linear_workspace_bytes(const TensorView& x, const LinearWeight& weight) {
  return gemm::workspace_bytes(gemm::make_product(x, weight));
}

std::vector<std::string> linear_plans(int64_t m, const LinearWeight& weight, int max_sms) {
  return gemm::describe_plans(gemm::make_weight(weight), m, max_sms);
}

}  // namespace nybble
