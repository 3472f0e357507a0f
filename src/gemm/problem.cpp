#include "gemm/problem.h"

#include "formats/validate.h"

namespace nybble::gemm {
namespace {

constexpr Checker kCheck("linear");

void check_operand(const char* name, const TensorView& view, std::initializer_list<int64_t> shape,
                   const Weight& weight) {
  kCheck.tensor(name, view, shape, {weight.spec.dtype}, weight.device);
  kCheck.contiguous_rows(name, view);
}

// A single row may claim any stride. It gets `single_stride`.
Rows rows_of(const TensorView& view, int64_t single_stride = 0) {
  return {static_cast<uint16_t*>(const_cast<void*>(view.data)),
          view.rank == 2 && view.shape[0] > 1 ? view.strides[0] : single_stride};
}

bool suits_vectors(const Rows& rows, int width) {
  return reinterpret_cast<uintptr_t>(rows.data) % (width * sizeof(uint16_t)) == 0 &&
         rows.stride % width == 0;
}

void check_choices(const WeightSpec& spec, const LinearOptions& options) {
  const auto check_enum = [](const char* name, auto value, auto last) {
    kCheck.that(static_cast<unsigned>(value) <= static_cast<unsigned>(last), name, " is ",
                static_cast<int>(value), ", which names no choice");
  };
  check_enum("activation", options.activation, Activation::kGeluTanh);
  check_enum("gate", options.gate, Gate::kHalves);
  check_enum("residual_op", options.residual_op, ResidualOp::kMultiply);
  kCheck.that(options.clamp >= 0, "clamp is ", options.clamp, ", but must be at least 0");
  kCheck.that(options.gate == Gate::kNone || spec.n % 2 == 0, "the weight has ", spec.n,
              " rows, but a gate needs an even number");
  kCheck.that(spec.paired || options.gate != Gate::kHalves,
              "gate is 'halves', but the weight is not paired: pair it once, before any call");
  kCheck.that(!spec.paired || options.gate == Gate::kHalves,
              "the weight is paired, so gate must be 'halves'");
  kCheck.that(options.residual || options.residual_op == ResidualOp::kAdd,
              "residual_op is 'multiply', but there is no residual");
}

Epilogue make_epilogue(int64_t m, const Weight& weight, const TensorView& out,
                       const LinearOptions& options) {
  const int64_t n = weight.spec.n;
  const int divisor = options.gate == Gate::kNone ? 1 : 2;
  check_operand("out", out, {m, n / divisor}, weight);
  kCheck.writable("out", out);
  Epilogue epilogue{.out = rows_of(out),
                    .bias = {},
                    .residual = {},
                    .n = static_cast<int>(n),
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
    epilogue.residual = rows_of(*residual);
    const bool in_place =
        residual->data == out.data && epilogue.residual.stride == epilogue.out.stride;
    if (!in_place) kCheck.disjoint("out", out, "residual", *residual);
  }

  constexpr int kWidth = Epilogue::kWidth;
  epilogue.vectors = n % kWidth == 0 && suits_vectors(epilogue.bias, kWidth) &&
                     suits_vectors(epilogue.out, kWidth / divisor) &&
                     suits_vectors(epilogue.residual, kWidth / divisor);
  epilogue.plain = epilogue.vectors && options.activation == Activation::kIdentity &&
                   divisor == 1 && epilogue.bias.stride == 0 && !options.residual &&
                   !options.final_relu && std::isinf(options.clamp);
  return epilogue;
}

void check_workspace(const TensorView& x, const TensorView& out, const LinearOptions& options) {
  const TensorView workspace = *options.workspace;
  kCheck.tensor("workspace", workspace, {workspace.shape[0]}, {DType::kUInt8}, x.device);
  kCheck.contiguous_rows("workspace", workspace);
  kCheck.that(reinterpret_cast<uintptr_t>(workspace.data) % 16 == 0, "workspace is at ",
              workspace.data, ", but must be at a multiple of 16");
  kCheck.disjoint("workspace", workspace, "x", x);
  kCheck.disjoint("workspace", workspace, "out", out);
  if (options.bias) kCheck.disjoint("workspace", workspace, "bias", *options.bias);
  if (options.residual) kCheck.disjoint("workspace", workspace, "residual", *options.residual);
}

}  // namespace

Activations make_activations(const TensorView& x, const Weight& weight) {
  validate(kCheck, weight);
  const WeightSpec& spec = weight.spec;
  kCheck.that(x.rank == 2, "x has ", x.rank, " dimensions, but must have 2");
  kCheck.that(x.shape[1] == spec.k, "x has ", x.shape[1], " columns, but the weight has ", spec.k);
  const int64_t m = x.shape[0];
  kCheck.that(m >= 0 && m <= kMaxTokens, "x has ", m, " rows, but must have 0 to ", kMaxTokens);
  check_operand("x", x, {m, spec.k}, weight);
  return {rows_of(x, round_up(spec.k, 8)), static_cast<int>(spec.k),
          static_cast<int>(spec.packed_k()), column_map(spec, weight.data)};
}

Problem make_problem(const TensorView& x, const Weight& weight, const MutableTensorView& out,
                     const LinearOptions& options) {
  const Activations activations = make_activations(x, weight);
  check_choices(weight.spec, options);
  const Epilogue epilogue = make_epilogue(x.shape[0], weight, out, options);
  kCheck.disjoint("out", out, "x", x);
  if (options.workspace) check_workspace(x, out, options);
  return {x.shape[0],
          weight.spec.dtype,
          activations,
          static_cast<const uint8_t*>(weight.data),
          Layout::of(weight.spec),
          epilogue};
}

}  // namespace nybble::gemm
