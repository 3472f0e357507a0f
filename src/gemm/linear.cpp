#include "nybble/linear.h"

#include "formats/validate.h"
#include "gemm/cpu.h"
#include "gemm/decode_plan.h"
#include "gemm/problem.h"
#include "runtime/gpu.h"

namespace nybble {
namespace {

bool suits_vectors(const TensorView& view) {
  constexpr int kWidth = gemm::Epilogue::kWidth;
  return reinterpret_cast<uintptr_t>(view.data) % (size_t{kWidth} * size_of(view.dtype)) == 0 &&
         (view.rank == 1 || view.shape[0] == 1 || view.strides[0] % kWidth == 0);
}

}  // namespace

gemm::Problem gemm::make_problem(const TensorView& x, const Weight& weight,
                                 const MutableTensorView& out, const LinearOptions& options) {
  const Checker check("linear");
  validate(check, weight);
  const WeightSpec& spec = weight.spec;
  check.that(x.rank == 2, "x has ", x.rank, " dimensions, but must have 2");
  check.that(x.shape[1] == spec.k, "x has ", x.shape[1], " columns, but the weight has ", spec.k);
  const int64_t m = x.shape[0];
  check.that(m >= 0 && m <= kMaxTokens, "x has ", m, " rows, but must have 0 to ", kMaxTokens);

  const auto check_operand = [&](const char* name, const TensorView& view,
                                 std::initializer_list<int64_t> shape) {
    check.tensor(name, view, shape, {spec.dtype}, weight.device);
    check.contiguous_rows(name, view);
  };
  check_operand("x", x, {m, spec.k});
  check_operand("out", out, {m, spec.n});
  check.writable("out", out);
  check.disjoint("out", out, "x", x);
  if (options.bias) {
    check_operand("bias", *options.bias, {spec.n});
    check.disjoint("out", out, "bias", *options.bias);
  }

  return {.m = m,
          .k = static_cast<int>(spec.k),
          .dtype = spec.dtype,
          .x = x.data,
          .x_stride = m > 1 ? x.strides[0] : round_up(spec.k, 8),
          .weight = static_cast<const uint8_t*>(weight.data),
          .layout = Layout::of(spec),
          .epilogue = {.out = out.data,
                       .out_stride = out.strides[0],
                       .n = static_cast<int>(spec.n),
                       .bias = options.bias ? options.bias->data : nullptr,
                       .vectors = spec.n % Epilogue::kWidth == 0 && suits_vectors(out) &&
                                  (!options.bias || suits_vectors(*options.bias))}};
}

void linear(const TensorView& x, const Weight& weight, const MutableTensorView& out,
            const LinearOptions& options, Stream stream) {
  const gemm::Problem problem = gemm::make_problem(x, weight, out, options);
  if (problem.m == 0) return;
  if (!weight.device.is_cuda()) return gemm::run_on_cpu(problem);
  if constexpr (kBuiltWithCuda) {
    const auto plan = gemm::plan_decode(problem.layout, problem.m, gpu_info(weight.device));
    gemm::launch_decode(plan, problem, weight.device, stream);
  }
}

}  // namespace nybble
