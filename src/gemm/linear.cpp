#include "nybble/linear.h"

#include "gemm/call.h"

namespace nybble {

void linear(const TensorView& x, const LinearWeight& weight, const MutableTensorView& out,
            const LinearOptions& options, Stream stream) {
  const gemm::Problem problem = gemm::make_problem(x, weight, out, options);
  gemm::run(problem, options.tuning, bytes_of(options.workspace), stream);
}

int64_t linear_workspace_bytes(const TensorView& x, const LinearWeight& weight) {
  return gemm::workspace_bytes(gemm::make_product(x, weight));
}

std::vector<std::string> linear_plans(int64_t m, const LinearWeight& weight, int max_sms) {
  return gemm::describe_plans(gemm::make_weight(weight), m, max_sms);
}

}  // namespace nybble
