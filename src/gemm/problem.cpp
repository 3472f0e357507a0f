#include "gemm/problem.h"

#include "formats/validate.h"
#include "runtime/gpu.h"

namespace nybble::gemm {
namespace {

constexpr Checker kCheck("linear");

void check_operand(const char* name, const TensorView& view, const Shape& shape,
                   const WeightOperand& weight) {
  kCheck.tensor(name, view, shape, {weight.dtype}, weight.device);
  kCheck.contiguous_rows(name, view);
}

// A single row may claim any stride. It gets `single_stride`.
Rows rows_of(const TensorView& view, int64_t single_stride = 0) {
  return {const_cast<void*>(view.data),
          view.rank == 2 && view.shape[0] > 1 ? view.strides[0] : single_stride};
}

WeightOperand operand_of(const Weight& weight) {
  validate(kCheck, weight);
  WeightOperand operand{WeightForm::of(weight.spec), static_cast<const uint8_t*>(weight.data),
                        weight.spec.dtype, weight.device};
  operand.paired = weight.spec.paired;
  return operand;
}

WeightOperand operand_of(const TensorView& weight) {
  kCheck.that(weight.rank == 2, "the weight has ", weight.rank, " dimensions, but must have 2");
  const int64_t n = weight.shape[0];
  const int64_t k = weight.shape[1];
  kCheck.that(std::min(n, k) >= 1 && std::max(n, k) <= WeightSpec::kMaxExtent,
              "the weight has shape [", n, ", ", k, "], but both must be from 1 to ",
              WeightSpec::kMaxExtent);
  kCheck.tensor("the weight", weight, {n, k}, {DType::kFloat16, DType::kBFloat16, DType::kFloat32},
                weight.device);
  require_backend(kCheck.op(), weight.device);

  const int size = size_of(weight.dtype);
  const int64_t row_stride = rows_of(weight, round_up(k, 8)).stride;
  const int64_t col_stride = k > 1 ? weight.strides[1] : 1;
  const bool suits_blas =
      (col_stride == 1 && row_stride >= k) || (row_stride == 1 && col_stride >= n);
  const WeightForm form{Layout::dense(n, k, 8 * size), static_cast<int>(n), static_cast<int>(k),
                        col_stride == 1 && suits_copies(weight.data, size * row_stride, size * k) &&
                            size * row_stride * n < int64_t{1} << 40,
                        suits_blas && std::max(row_stride, col_stride) <= INT32_MAX};
  return {form,         static_cast<const uint8_t*>(weight.data),
          weight.dtype, weight.device,
          row_stride,   col_stride};
}

void check_choices(const WeightOperand& weight, const LinearOptions& options) {
  kCheck.choice("activation", options.activation, Activation::kGeluTanh);
  kCheck.choice("gate", options.gate, Gate::kHalves);
  kCheck.choice("residual_op", options.residual_op, ResidualOp::kMultiply);
  kCheck.that(options.clamp >= 0, "clamp is ", options.clamp, ", but must be at least 0");
  kCheck.that(options.gate == Gate::kNone || weight.n % 2 == 0, "the weight has ", weight.n,
              " rows, but a gate needs an even number");
  kCheck.that(weight.paired || options.gate != Gate::kHalves,
              "gate is 'halves', but the weight is not paired: pair it once, before any call");
  kCheck.that(!weight.paired || options.gate == Gate::kHalves,
              "the weight is paired, so gate must be 'halves'");
  kCheck.that(options.residual || options.residual_op == ResidualOp::kAdd,
              "residual_op is 'multiply', but there is no residual");
}

Epilogue make_epilogue(int64_t m, const WeightOperand& weight, const TensorView& out,
                       const LinearOptions& options) {
  const int64_t n = weight.n;
  const int divisor = options.gate == Gate::kNone ? 1 : 2;
  check_operand("out", out, {m, n / divisor}, weight);
  kCheck.writable("out", out);
  Epilogue epilogue{.out = rows_of(out, round_up(n, 8)),
                    .bias = {},
                    .residual = {},
                    .n = weight.n,
                    .final_relu = options.final_relu,
                    .activation = options.activation,
                    .gate = options.gate,
                    .residual_op = options.residual_op,
                    .clamp = options.clamp};
  if (const auto& bias = options.bias) {
    bias->rank == 2 ? check_operand("bias", *bias, {m, n}, weight)
                    : check_operand("bias", *bias, {n}, weight);
    kCheck.disjoint("out", out, "bias", *bias);
    epilogue.bias = rows_of(*bias);
  }
  if (const auto& residual = options.residual) {
    check_operand("residual", *residual, {m, n / divisor}, weight);
    epilogue.residual = rows_of(*residual, round_up(n, 8));
    const bool in_place =
        residual->data == out.data && epilogue.residual.stride == epilogue.out.stride;
    if (!in_place) kCheck.disjoint("out", out, "residual", *residual);
  }

  const auto suits_vectors = [&](const Rows& rows, int64_t width) {
    return reinterpret_cast<uintptr_t>(rows.data) % (width * size_of(weight.dtype)) == 0 &&
           rows.stride % width == 0;
  };
  constexpr int kWidth = Epilogue::kWidth;
  epilogue.vectors = n % kWidth == 0 && suits_vectors(epilogue.bias, kWidth) &&
                     suits_vectors(epilogue.out, kWidth / divisor) &&
                     suits_vectors(epilogue.residual, kWidth / divisor);
  epilogue.only_bias = options.activation == Activation::kIdentity && divisor == 1 &&
                       epilogue.bias.stride == 0 && !options.residual && !options.final_relu &&
                       std::isinf(options.clamp);
  epilogue.plain = epilogue.vectors && epilogue.only_bias;
  return epilogue;
}

}  // namespace

WeightOperand make_weight(const LinearWeight& weight) {
  return std::visit([](const auto& given) { return operand_of(given); }, weight);
}

Problem make_product(const TensorView& x, const LinearWeight& weight) {
  const WeightOperand operand = make_weight(weight);
  const int k = operand.k;
  kCheck.that(x.rank == 2, "x has ", x.rank, " dimensions, but must have 2");
  kCheck.that(x.shape[1] == k, "x has ", x.shape[1], " columns, but the weight has ", k);
  const int64_t m = x.shape[0];
  kCheck.that(m >= 0 && m <= kMaxTokens, "x has ", m, " rows, but must have 0 to ", kMaxTokens);
  check_operand("x", x, {m, k}, operand);

  Activations activations{rows_of(x, round_up(k, 8)), k, k};
  if (const auto* packed = std::get_if<Weight>(&weight)) {
    activations.k = static_cast<int>(packed->spec.packed_k());
    activations.columns = column_map(packed->spec, packed->data);
  }
  const int64_t size = size_of(x.dtype);
  activations.is_direct = activations.columns == nullptr &&
                          suits_copies(x.data, size * activations.rows.stride, size * k);
  return {m, activations, operand, {}};
}

Problem make_problem(const TensorView& x, const LinearWeight& weight, const MutableTensorView& out,
                     const LinearOptions& options) {
  Problem problem = make_product(x, weight);
  std::optional<TensorView> dense;
  if (const auto* view = std::get_if<TensorView>(&weight)) {
    dense = *view;
    problem.weight.paired = options.gate == Gate::kHalves;
  }
  check_choices(problem.weight, options);
  problem.epilogue = make_epilogue(problem.m, problem.weight, out, options);
  kCheck.disjoint("out", out, "x", x);
  if (dense) kCheck.disjoint("out", out, "the weight", *dense);
  if (options.workspace) {
    kCheck.workspace(*options.workspace, x.device,
                     {{"x", x},
                      {"the weight", dense},
                      {"out", out},
                      {"bias", options.bias},
                      {"residual", options.residual}});
  }
  return problem;
}

}  // namespace nybble::gemm
