// torch.ops.nybble.linear, its other forms, its plans, and the quantizing of its input.
#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "convert.h"

namespace nybble::ops {
namespace {

// The options that are small integers: activation, gate, residual_op, final_relu, plan, max_sms,
// batch_invariant.
using Choices = std::vector<int64_t>;

LinearOptions to_options(const Choices& choices, std::optional<double> clamp,
                         const std::optional<Scale>& x_scale) {
  LinearOptions options{.x_scale = x_scale};
  if (clamp) options.clamp = static_cast<float>(*clamp);
  const auto at = [&](int index) {
    return static_cast<int>(std::clamp<int64_t>(choices.at(index), INT_MIN, INT_MAX));
  };
  options.activation = static_cast<Activation>(at(0));
  options.gate = static_cast<Gate>(at(1));
  options.residual_op = static_cast<ResidualOp>(at(2));
  options.final_relu = at(3) != 0;
  options.tuning = {.plan = at(4), .max_sms = at(5), .batch_invariant = at(6) != 0};
  return options;
}

// One scale for all of x, or one for each of its rows.
struct GivenScale {
  GivenScale(const char* name, const Tensor& x, const std::optional<Tensor>& tensor,
             std::optional<double> number) {
    if (number) scale = Scale{static_cast<float>(*number)};
    if (!tensor) return;
    std::vector<int64_t> shape = shape_like("x", x, 1);
    if (tensor->dim() < x.dim()) shape.pop_back();
    if (tensor->numel() != 1) check_shape(name, *tensor, shape);
    owner = tensor->is_contiguous() ? aligned(*tensor) : torch::stable::contiguous(*tensor);
    const TensorView view = shapeless_view(name, *owner);
    scale = Scale{.tensor = TensorView::vector(view.data, view.dtype, view.device, owner->numel())};
  }

  std::optional<Tensor> owner;
  std::optional<Scale> scale;
};

// A packed weight, or with no spec an unquantized one.
struct GivenWeight {
  GivenWeight(const Tensor& tensor, const SpecFields& spec) {
    if (!spec.empty()) {
      const Weight packed = to_weight(tensor, spec);
      operand = packed;
      like = TensorView::vector(nullptr, packed.spec.dtype, packed.device, packed.spec.n);
      return;
    }
    owner = aligned(tensor);
    operand = like = to_view("linear: w", *owner);
    if (like.rank != 2) fail("linear: w has ", like.rank, " dimensions, but must have 2");
  }

  std::optional<Tensor> owner;
  LinearWeight operand;
  TensorView like;  // For its dtype, its device and its first size.
};

// An `rms_norm` of x, with room for its result.
struct GivenNorm {
  GivenNorm(const Tensor& x, const std::optional<Tensor>& weight, double epsilon,
            LinearOptions& options) {
    if (!weight) return;
    const TensorView like = shapeless_view("linear: x", x);
    const auto shape = shape_like("linear: x", x, x.dim() > 0 ? x.sizes().back() : 0);
    check_shape("linear: norm", *weight, {shape.back()});
    options.norm = {
        input.emplace(Input::of("linear: norm", *weight)).vector(), static_cast<float>(epsilon),
        result_rows("scratch", scratch.emplace(allocate(shape, like.dtype, like.device)))};
  }

  std::optional<Input> input;
  std::optional<Tensor> scratch;
};

Tensor run(const Tensor& x, const GivenWeight& given, const std::optional<Tensor>& bias,
           const std::optional<Tensor>& residual, LinearOptions options, const Tensor* given_out) {
  const LinearWeight& weight = given.operand;
  const Device device = given.like.device;
  const int64_t n = given.like.shape[0];
  const auto shape = shape_like("linear: x", x, options.gate == Gate::kNone ? n : n / 2);
  if (given_out != nullptr) check_shape("linear: out", *given_out, shape);
  Tensor out = given_out != nullptr ? *given_out : allocate(shape, given.like.dtype, device);
  const MutableTensorView out_rows = result_rows("linear: out", out);

  const Input input = Input::of("linear: x", x);
  std::optional<Input> bias_input;
  if (bias) {
    const bool is_row = bias->dim() < 2;
    if (!is_row || bias->dim() == 0)
      check_shape("linear: bias", *bias, is_row ? std::vector{n} : shape_like("linear: x", x, n));
    bias_input = Input::of("linear: bias", *bias);
    options.bias = is_row ? bias_input->vector() : bias_input->view;
  }
  std::optional<Input> residual_input;
  if (residual) {
    check_shape("linear: residual", *residual, shape);
    residual_input = Input::of("linear: residual", *residual);
    options.residual = residual_input->view;
  }
  const auto workspace = allocate_workspace(linear_workspace_bytes(input.view, weight), device);
  options.workspace = to_view("linear: workspace", workspace);
  linear(input.view, weight, out_rows, options, current_stream(device));
  return out;
}

Tensor linear_op(const Tensor& x, const Tensor& w, const SpecFields& spec,
                 const std::optional<Tensor>& bias) {
  return run(x, {w, spec}, bias, std::nullopt, {}, nullptr);
}

Tensor fused_linear_op(const Tensor& x, const Tensor& w, const SpecFields& spec,
                       const std::optional<Tensor>& bias, const std::optional<Tensor>& residual,
                       const Choices& choices, std::optional<double> clamp,
                       const std::optional<Tensor>& x_scale, std::optional<double> x_factor,
                       const std::optional<Tensor>& norm, double epsilon) {
  const GivenScale given("linear: x_scale", x, x_scale, x_factor);
  LinearOptions options = to_options(choices, clamp, given.scale);
  const GivenNorm given_norm(x, norm, epsilon, options);
  return run(x, {w, spec}, bias, residual, options, nullptr);
}

void linear_into_op(const Tensor& x, const Tensor& w, const SpecFields& spec,
                    const std::optional<Tensor>& bias, const std::optional<Tensor>& residual,
                    const Choices& choices, std::optional<double> clamp,
                    const std::optional<Tensor>& x_scale, std::optional<double> x_factor,
                    const std::optional<Tensor>& norm, double epsilon,
                    std::optional<double> out_scale, const Tensor& out) {
  const GivenScale given("linear: x_scale", x, x_scale, x_factor);
  LinearOptions options = to_options(choices, clamp, given.scale);
  const GivenNorm given_norm(x, norm, epsilon, options);
  if (out_scale) options.out_scale = static_cast<float>(*out_scale);
  run(x, {w, spec}, bias, residual, options, &out);
}

DType narrow_dtype(bool is_fp8) { return is_fp8 ? DType::kFloat8E4M3 : DType::kInt8; }

std::tuple<Tensor, Tensor> quantize_rows_op(const Tensor& x, bool is_fp8) {
  const Input input = Input::of("quantize_activations: x", x);
  const Device device = input.view.device;
  const Tensor out =
      allocate(shape_like("x", x, input.view.shape[1]), narrow_dtype(is_fp8), device);
  const Tensor scales = allocate(shape_like("x", x, 1), DType::kFloat32, device);
  quantize_activations(
      input.view, result_rows("out", out),
      MutableTensorView::vector(scales.data_ptr(), DType::kFloat32, device, scales.numel()),
      current_stream(device));
  return {out, scales};
}

Tensor quantize_with_scale_op(const Tensor& x, bool is_fp8, const Tensor& scale) {
  const Input input = Input::of("quantize_activations: x", x);
  const Device device = input.view.device;
  const GivenScale given("quantize_activations: scale", x, scale, std::nullopt);
  Tensor out = allocate(shape_like("x", x, input.view.shape[1]), narrow_dtype(is_fp8), device);
  quantize_activations(input.view, result_rows("out", out), given.scale.value_or(Scale{}),
                       current_stream(device));
  return out;
}

// One plan a line.
std::string linear_plans_op(int64_t m, const Tensor& w, const SpecFields& spec, int64_t max_sms) {
  std::string lines;
  const int cap = static_cast<int>(std::clamp<int64_t>(max_sms, INT_MIN, INT_MAX));
  for (const std::string& plan : linear_plans(m, GivenWeight(w, spec).operand, cap))
    lines += plan + "\n";
  return lines;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nybble, library) {
  // Each argument costs host time, so the plain product has a short form of its own.
  library.def("linear(Tensor x, Tensor w, int[] spec, Tensor? bias) -> Tensor");
  library.def(
      "fused_linear(Tensor x, Tensor w, int[] spec, Tensor? bias, Tensor? residual, int[] "
      "choices, float? clamp, Tensor? x_scale, float? x_factor, Tensor? norm, float epsilon) -> "
      "Tensor");
  library.def(
      "linear_into(Tensor x, Tensor w, int[] spec, Tensor? bias, Tensor? residual, int[] "
      "choices, float? clamp, Tensor? x_scale, float? x_factor, Tensor? norm, float epsilon, "
      "float? out_scale, Tensor(a!) out) "
      "-> ()");
  library.def("quantize_rows(Tensor x, bool is_fp8) -> (Tensor, Tensor)");
  library.def("quantize_with_scale(Tensor x, bool is_fp8, Tensor scale) -> Tensor");
  library.def("linear_plans(int m, Tensor w, int[] spec, int max_sms) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(nybble, CompositeExplicitAutograd, library) {
  library.impl("linear", TORCH_BOX(&linear_op));
  library.impl("fused_linear", TORCH_BOX(&fused_linear_op));
  library.impl("linear_into", TORCH_BOX(&linear_into_op));
  library.impl("quantize_rows", TORCH_BOX(&quantize_rows_op));
  library.impl("quantize_with_scale", TORCH_BOX(&quantize_with_scale_op));
  library.impl("linear_plans", TORCH_BOX(&linear_plans_op));
}

}  // namespace nybble::ops
