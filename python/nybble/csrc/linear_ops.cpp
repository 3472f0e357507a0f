// torch.ops.nybble.linear and its form with an output tensor.
#include <torch/csrc/stable/ops.h>

#include "convert.h"

namespace nybble::ops {
namespace {

std::vector<int64_t> result_shape(const Tensor& x, const Weight& weight) {
  const auto sizes = x.sizes();
  if (sizes.empty()) fail("linear: x has 0 dimensions, but must have at least 1");
  std::vector<int64_t> shape(sizes.begin(), sizes.end());
  shape.back() = weight.spec.n;
  return shape;
}

template <class Shape>
std::string describe(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// An operand with contiguous rows, copied if need be.
struct Input {
  Tensor owner;
  TensorView view;

  static Input rows(const char* name, const Tensor& tensor) {
    Tensor owner = aligned(tensor);
    if (const auto view = to_rows(name, owner)) return {std::move(owner), *view};
    return rows(name, torch::stable::contiguous(owner));
  }

  static Input dense(const char* name, const Tensor& tensor) {
    Tensor owner = tensor.is_contiguous() ? aligned(tensor) : torch::stable::contiguous(tensor);
    const TensorView view = to_view(name, owner);
    return {std::move(owner), view};
  }
};

void run(const Tensor& x, const Weight& weight, const std::optional<Tensor>& bias,
         const Tensor& out) {
  const Input x_input = Input::rows("linear: x", x);
  const auto bias_input = bias ? std::optional(Input::dense("linear: bias", *bias)) : std::nullopt;
  const auto out_rows = to_rows("linear: out", out);
  if (!out_rows) {
    fail("linear: out has strides ", describe(out.strides()),
         ", but its rows must be contiguous and evenly spaced");
  }
  LinearOptions options;
  if (bias_input) options.bias = bias_input->view;
  linear(x_input.view, weight, *out_rows, options, current_stream(weight.device));
}

Tensor linear_op(const Tensor& x, const Tensor& packed, const SpecFields& spec,
                 const std::optional<Tensor>& bias) {
  const Weight weight = to_weight(packed, spec);
  Tensor out = allocate(result_shape(x, weight), weight.spec.dtype, weight.device);
  run(x, weight, bias, out);
  return out;
}

void linear_into_op(const Tensor& x, const Tensor& packed, const SpecFields& spec,
                    const std::optional<Tensor>& bias, const Tensor& out) {
  const Weight weight = to_weight(packed, spec);
  const auto shape = result_shape(x, weight);
  const auto given = out.sizes();
  if (!std::equal(given.begin(), given.end(), shape.begin(), shape.end())) {
    fail("linear: out has shape ", describe(given), ", but must have ", describe(shape));
  }
  run(x, weight, bias, out);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nybble, library) {
  library.def("linear(Tensor x, Tensor packed, int[] spec, Tensor? bias) -> Tensor");
  library.def(
      "linear_into(Tensor x, Tensor packed, int[] spec, Tensor? bias, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(nybble, CompositeExplicitAutograd, library) {
  library.impl("linear", TORCH_BOX(&linear_op));
  library.impl("linear_into", TORCH_BOX(&linear_into_op));
}

}  // namespace nybble::ops
