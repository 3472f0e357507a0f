// torch.ops.nybble.rms_norm, append_kv and sample.
#include "convert.h"

namespace nybble::ops {
namespace {

using Optional = std::optional<Tensor>;

Tensor rms_norm_op(const Tensor& x, const Tensor& weight, double epsilon) {
  const Input input = Input::of("rms_norm: x", x);
  const auto shape = shape_like("x", x, input.view.shape[1]);
  check_shape("rms_norm: weight", weight, {shape.back()});
  Tensor out = allocate(shape, input.view.dtype, input.view.device);
  rms_norm(input.view, Input::of("rms_norm: weight", weight).vector(), static_cast<float>(epsilon),
           result_rows("out", out), current_stream(input.view.device));
  return out;
}

void append_kv_op(const Tensor& k, const Tensor& v, const Tensor& k_cache, const Tensor& v_cache,
                  const Tensor& slots, const Optional& q, const Optional& q_norm,
                  const Optional& k_norm, double epsilon, const Optional& rotations, double k_scale,
                  double v_scale) {
  std::vector<Tensor> owners;
  const auto input = [&](const char* name, const Optional& tensor) -> std::optional<TensorView> {
    if (!tensor) return std::nullopt;
    return to_view(name, owners.emplace_back(with_aligned_heads(*tensor)));
  };
  const TensorView keys = input("append_kv: k", k).value_or(TensorView{});
  append_kv(keys, input("append_kv: v", v).value_or(TensorView{}),
            to_view("append_kv: k_cache", k_cache), to_view("append_kv: v_cache", v_cache),
            to_view("append_kv: slots", slots),
            {to_view("append_kv: q", q), input("append_kv: q_norm", q_norm),
             input("append_kv: k_norm", k_norm), static_cast<float>(epsilon),
             input("append_kv: rotations", rotations), static_cast<float>(k_scale),
             static_cast<float>(v_scale)},
            current_stream(keys.device));
}

void sample_op(const Tensor& logits, const Optional& marks, double penalty, const Optional& noise,
               double temperature, int64_t top_k, double top_p, const Tensor& tokens) {
  if (logits.dim() != 2) fail("sample: logits has ", logits.dim(), " dimensions, but must have 2");
  const Input input = Input::of("sample: logits", logits);
  sample(input.view, to_view("sample: out", tokens),
         {to_view("sample: marks", marks), static_cast<float>(penalty),
          to_view("sample: noise", noise), static_cast<float>(temperature), top_k,
          static_cast<float>(top_p)},
         current_stream(input.view.device));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nybble, library) {
  library.def("rms_norm(Tensor x, Tensor weight, float epsilon) -> Tensor");
  library.def(
      "append_kv(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, "
      "Tensor(c!)? q, Tensor? q_norm, Tensor? k_norm, float epsilon, Tensor? rotations, float "
      "k_scale, float v_scale) -> ()");
  library.def(
      "sample(Tensor logits, Tensor? marks, float penalty, Tensor? noise, float temperature, int "
      "top_k, float top_p, Tensor(a!) tokens) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(nybble, CompositeExplicitAutograd, library) {
  library.impl("rms_norm", TORCH_BOX(&rms_norm_op));
  library.impl("append_kv", TORCH_BOX(&append_kv_op));
  library.impl("sample", TORCH_BOX(&sample_op));
}

}  // namespace nybble::ops
