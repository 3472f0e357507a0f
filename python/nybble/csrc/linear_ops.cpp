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

void run(const Tensor& x, const Weight& weight, const std::optional<Tensor>& bias,
         const Tensor& out) {
  const auto x_rows = to_rows("linear: x", x);
  if (!x_rows) return run(torch::stable::contiguous(x), weight, bias, out);
  const auto bias_view = to_view("linear: bias", bias);
  if (bias_view && bias_view->rank == 1 && !bias->is_contiguous()) {
    return run(x, weight, torch::stable::contiguous(*bias), out);
  }
  const auto out_rows = to_rows("linear: out", out);
  if (!out_rows) {
    fail("linear: out has strides ", describe(out.strides()),
         ", but its rows must be contiguous and evenly spaced");
  }
  linear(*x_rows, weight, *out_rows, {.bias = bias_view}, current_stream(weight.device));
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
