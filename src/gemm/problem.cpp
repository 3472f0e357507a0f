#include "gemm/problem.h"

#include "formats/validate.h"
#include "layers/norm.h"

namespace nybble::gemm {
namespace {

constexpr Checker kCheck("linear");
using enum DType;

// With 8-bit activations, it may have any of `dtypes`.
Rows checked_rows(const char* name, const TensorView& view, const Shape& shape,
                  const WeightOperand& weight, std::initializer_list<DType> dtypes,
                  int64_t single_stride) {
  weight.layout.takes_bytes() ? kCheck.rows(name, view, shape, dtypes, weight.device)
                              : kCheck.rows(name, view, shape, {weight.dtype}, weight.device);
  return Rows::of(view, single_stride);
}

WeightOperand operand_of(const Weight& weight) {
  validate(kCheck, weight);
  WeightOperand operand{WeightForm::of(weight.spec), static_cast<const uint8_t*>(weight.data),
                        weight.spec.dtype, weight.device};
  operand.paired = weight.spec.paired;
  return operand;
}

WeightOperand operand_of(const TensorView& weight) {
  kCheck.rank("the weight", weight, 2);
  const int64_t n = weight.shape[0];
  const int64_t k = weight.shape[1];
  kCheck.that(std::min(n, k) >= 1 && std::max(n, k) <= WeightSpec::kMaxExtent,
              "the weight has shape [", n, ", ", k, "], but both must be from 1 to ",
              WeightSpec::kMaxExtent);
  kCheck.tensor("the weight", weight, {n, k}, {kFloat16, kBFloat16, kFloat32}, weight.device);
  require_backend(kCheck.op(), weight.device);

  const int size = size_of(weight.dtype);
  const int64_t row_stride = Rows::of(weight, round_up(k, 8)).stride;
  const int64_t col_stride = k > 1 ? weight.strides[1] : 1;
  const bool suits_blas =
      (col_stride == 1 && row_stride >= k) || (row_stride == 1 && col_stride >= n);
  const WeightForm form{Layout::dense(n, k, 8 * size), static_cast<int>(n), static_cast<int>(k),
                        col_stride == 1 && suits_copies(weight.data, size * row_stride, size * k) &&
                            size * row_stride * n < kCopyStrideLimit,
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
  const Shape result{m, n / divisor};
  Epilogue epilogue{
      .out = checked_rows("out", out, result, weight,
                          {kFloat16, kBFloat16, kFloat32, kInt8, kInt32}, round_up(n, 16)),
      .bias = {},
      .residual = {},
      .n = weight.n,
      .final_relu = options.final_relu,
      .activation = options.activation,
      .gate = options.gate,
      .residual_op = options.residual_op,
      .clamp = options.clamp};
  kCheck.writable("out", out);
  if (const auto& bias = options.bias) {
    const bool is_scaled = weight.layout.takes_bytes() && bias->rank != 2;
    (is_scaled ? epilogue.scaling.bias : epilogue.bias) =
        checked_rows("bias", *bias, bias->rank == 2 ? Shape{m, n} : Shape{n}, weight,
                     {kFloat16, kBFloat16, kFloat32}, 0);
    kCheck.disjoint("out", out, "bias", *bias);
  }
  if (const auto& residual = options.residual) {
    epilogue.residual = checked_rows("residual", *residual, result, weight,
                                     {kFloat16, kBFloat16, kFloat32}, round_up(n, 16));
    const bool in_place = residual->data == out.data && residual->dtype == out.dtype &&
                          epilogue.residual.stride == epilogue.out.stride;
    if (!in_place) kCheck.disjoint("out", out, "residual", *residual);
  }

  constexpr int kWidth = Epilogue::kWidth;
  epilogue.vectors = n % kWidth == 0 && epilogue.bias.is_aligned(kWidth) &&
                     epilogue.out.is_aligned(kWidth / divisor) &&
                     epilogue.residual.is_aligned(kWidth / divisor);
  const bool has_bias_rows = epilogue.has_bias_rows(weight.layout.takes_bytes());
  if (weight.layout.takes_bytes() && has_bias_rows) epilogue.vectors = false;
  epilogue.only_bias = options.activation == Activation::kIdentity && divisor == 1 &&
                       !has_bias_rows && !options.residual && !options.final_relu &&
                       std::isinf(options.clamp);
  epilogue.plain = epilogue.vectors && epilogue.only_bias;
  return epilogue;
}

void add_scales(Problem& problem, const TensorView& out, const LinearOptions& options) {
  const WeightOperand& weight = problem.weight;
  if (!weight.layout.takes_bytes()) {
    return kCheck.that(!options.x_scale && !options.out_scale,
                       options.x_scale ? "x_scale" : "out_scale",
                       " is given, but the weight is not for 8-bit activations");
  }
  Epilogue& epilogue = problem.epilogue;
  Scaling& scaling = epilogue.scaling;
  scaling.n = weight.n;
  scaling.halves = options.gate == Gate::kHalves;
  if (is_in_cores(weight.layout.scheme))
    scaling.weight_scales =
        reinterpret_cast<const float*>(weight.data + weight.layout.row_scale_at(0));

  const DType x_dtype = problem.x.rows.dtype;
  problem.finds_scales = !options.x_scale && x_dtype != weight.x_dtype();
  if (options.x_scale) {
    scaling.x = make_x_scale(kCheck, "x_scale", *options.x_scale, problem.m, weight.device);
    scaling.factor = scaling.x.factor;
    if (const auto& given = options.x_scale->tensor) kCheck.disjoint("out", out, "x_scale", *given);
  }
  if (out.dtype == kInt32) {
    kCheck.that(sums_integers(weight.layout.scheme),
                "out is int32, but only w8a8 has integer sums");
    kCheck.that(
        epilogue.only_bias && !options.bias,
        "out is int32, which takes the sums as they are, but a bias or another step is given");
    kCheck.that(!problem.finds_scales, "out is int32, so x must be int8 or come with an x_scale");
  } else {
    kCheck.that(options.x_scale || problem.finds_scales, "x is ", x_dtype,
                ", so x_scale must be given");
  }
  kCheck.that(options.out_scale.has_value() == (out.dtype == kInt8), "out is ", out.dtype,
              ", so out_scale must ", options.out_scale ? "not " : "", "be given");
  if (options.out_scale) {
    kCheck.invertible("out_scale", *options.out_scale);
    epilogue.out_factor = 1 / *options.out_scale;
  }
}

}  // namespace

Activations Activations::of(const TensorView& x) {
  const auto k = static_cast<int>(x.shape[1]);
  const Rows rows = Rows::of(x, round_up(k, 16));
  const int64_t size = size_of(x.dtype);
  return {rows, k, k, nullptr, suits_copies(x.data, size * rows.stride, size * k)};
}

XScale make_x_scale(const Checker& check, const char* name, const Scale& scale, int64_t m,
                    Device device) {
  if (!scale.tensor) {
    check.invertible(name, scale.value);
    return {.factor = scale.value};
  }
  const TensorView& given = *scale.tensor;
  const bool is_one = given.rank == 0 || (given.rank == 1 && given.shape[0] == 1);
  check.tensor(name, given, is_one ? Shape(given) : Shape{m}, {kFloat32}, device);
  return {{const_cast<void*>(given.data), is_one ? 0 : given.strides[0], kFloat32}};
}

WeightOperand make_weight(const LinearWeight& weight) {
  return std::visit([](const auto& given) { return operand_of(given); }, weight);
}

Problem make_product(const TensorView& x, const LinearWeight& weight) {
  const WeightOperand operand = make_weight(weight);
  const int k = operand.k;
  kCheck.rank("x", x, 2);
  kCheck.that(x.shape[1] == k, "x has ", x.shape[1], " columns, but the weight has ", k);
  const int64_t m = x.shape[0];
  kCheck.that(m >= 0 && m <= kMaxTokens, "x has ", m, " rows, but must have 0 to ", kMaxTokens);
  checked_rows("x", x, {m, k}, operand, {operand.x_dtype(), kFloat16, kBFloat16, kFloat32}, 0);

  Activations activations = Activations::of(x);
  if (const auto* packed = std::get_if<Weight>(&weight)) {
    activations.k = static_cast<int>(packed->spec.packed_k());
    activations.columns = column_map(packed->spec, packed->data);
  }
  if (activations.columns != nullptr) activations.is_direct = false;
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
  add_scales(problem, out, options);
  kCheck.disjoint("out", out, "x", x);
  if (dense) kCheck.disjoint("out", out, "the weight", *dense);
  if (const auto& norm = options.norm) {
    layers::check_norm(kCheck, x, norm->weight, norm->epsilon, norm->scratch);
    kCheck.results({{"the norm's scratch", norm->scratch}}, {{"out", out},
                                                             {"the weight", dense},
                                                             {"bias", options.bias},
                                                             {"residual", options.residual},
                                                             {"workspace", options.workspace}});
    kCheck.disjoint("out", out, "the norm's weight", norm->weight);
  }
  if (options.workspace) {
    kCheck.workspace(*options.workspace, x.device,
                     {{"x", x},
                      {"the weight", dense},
                      {"out", out},
                      {"bias", options.bias},
                      {"x_scale", options.x_scale ? options.x_scale->tensor : std::nullopt},
                      {"residual", options.residual}});
  }
  return problem;
}

}  // namespace nybble::gemm
