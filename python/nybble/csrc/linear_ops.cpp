// torch.ops.nybble.linear, its form with an output tensor, and its plans.
#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "convert.h"

namespace nybble::ops {
namespace {

// The options that are small integers: activation, gate, residual_op, final_relu, plan, max_sms.
using Choices = std::vector<int64_t>;

LinearOptions to_options(const Choices& choices, std::optional<double> clamp) {
  LinearOptions options;
  if (clamp) options.clamp = static_cast<float>(*clamp);
  const auto at = [&](int index) {
    return static_cast<int>(std::clamp<int64_t>(choices.at(index), INT_MIN, INT_MAX));
  };
  options.activation = static_cast<Activation>(at(0));
  options.gate = static_cast<Gate>(at(1));
  options.residual_op = static_cast<ResidualOp>(at(2));
  options.final_relu = at(3) != 0;
  options.tuning = {.plan = at(4), .max_sms = at(5)};
  return options;
}

template <class Shape>
std::string describe(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// `[..., cols]` for an x of `[..., k]`.
std::vector<int64_t> shape_like(const Tensor& x, int64_t cols) {
  const auto sizes = x.sizes();
  if (sizes.empty()) fail("linear: x has 0 dimensions, but must have at least 1");
  std::vector<int64_t> shape(sizes.begin(), sizes.end());
  shape.back() = cols;
  return shape;
}

void check_shape(const char* name, const Tensor& tensor, const std::vector<int64_t>& shape) {
  const auto given = tensor.sizes();
  if (!std::equal(given.begin(), given.end(), shape.begin(), shape.end())) {
    fail(name, " has shape ", describe(given), ", but must have ", describe(shape));
  }
}

// An operand as a matrix with contiguous rows, copied if need be.
struct Input {
  Tensor owner;
  TensorView view;

  static Input of(const char* name, const Tensor& tensor) {
    Tensor owner = aligned(tensor);
    if (const auto view = to_rows(name, owner)) return {std::move(owner), *view};
    return of(name, torch::stable::contiguous(owner));
  }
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

Tensor run(const Tensor& x, const GivenWeight& given, const std::optional<Tensor>& bias,
           const std::optional<Tensor>& residual, LinearOptions options, const Tensor* given_out) {
  const LinearWeight& weight = given.operand;
  const Device device = given.like.device;
  const int64_t n = given.like.shape[0];
  const auto shape = shape_like(x, options.gate == Gate::kNone ? n : n / 2);
  if (given_out != nullptr) check_shape("linear: out", *given_out, shape);
  Tensor out = given_out != nullptr ? *given_out : allocate(shape, given.like.dtype, device);
  const auto out_rows = to_rows("linear: out", out);
  if (!out_rows) {
    fail("linear: out has strides ", describe(out.strides()),
         ", but its rows must be contiguous and evenly spaced");
  }

  const Input input = Input::of("linear: x", x);
  std::optional<Input> bias_input;
  if (bias) {
    const bool is_row = bias->dim() < 2;
    if (!is_row || bias->dim() == 0)
      check_shape("linear: bias", *bias, is_row ? std::vector{n} : shape_like(x, n));
    bias_input = Input::of("linear: bias", *bias);
    const TensorView& view = bias_input->view;
    options.bias =
        is_row ? TensorView::vector(view.data, view.dtype, view.device, view.shape[1]) : view;
  }
  std::optional<Input> residual_input;
  if (residual) {
    check_shape("linear: residual", *residual, shape);
    residual_input = Input::of("linear: residual", *residual);
    options.residual = residual_input->view;
  }
  std::optional<Tensor> workspace;
  if (const int64_t bytes = linear_workspace_bytes(input.view, weight); bytes > 0) {
    workspace = allocate({bytes}, DType::kUInt8, device);
    options.workspace = to_view("linear: workspace", workspace);
  }
  linear(input.view, weight, *out_rows, options, current_stream(device));
  return out;
}

Tensor linear_op(const Tensor& x, const Tensor& w, const SpecFields& spec,
                 const std::optional<Tensor>& bias) {
  return run(x, {w, spec}, bias, std::nullopt, {}, nullptr);
}

Tensor fused_linear_op(const Tensor& x, const Tensor& w, const SpecFields& spec,
                       const std::optional<Tensor>& bias, const std::optional<Tensor>& residual,
                       const Choices& choices, std::optional<double> clamp) {
  return run(x, {w, spec}, bias, residual, to_options(choices, clamp), nullptr);
}

void linear_into_op(const Tensor& x, const Tensor& w, const SpecFields& spec,
                    const std::optional<Tensor>& bias, const std::optional<Tensor>& residual,
                    const Choices& choices, std::optional<double> clamp, const Tensor& out) {
  run(x, {w, spec}, bias, residual, to_options(choices, clamp), &out);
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
      "choices, float? clamp) -> Tensor");
  library.def(
      "linear_into(Tensor x, Tensor w, int[] spec, Tensor? bias, Tensor? residual, int[] "
      "choices, float? clamp, Tensor(a!) out) -> ()");
  library.def("linear_plans(int m, Tensor w, int[] spec, int max_sms) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(nybble, CompositeExplicitAutograd, library) {
  library.impl("linear", TORCH_BOX(&linear_op));
  library.impl("fused_linear", TORCH_BOX(&fused_linear_op));
  library.impl("linear_into", TORCH_BOX(&linear_into_op));
  library.impl("linear_plans", TORCH_BOX(&linear_plans_op));
}

}  // namespace nybble::ops
