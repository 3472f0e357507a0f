// torch.ops.nybble.rms_norm, append_kv, append_and_attend and sample.
#include "convert.h"

namespace nybble::ops {
namespace {

using Optional = std::optional<Tensor>;
using Numbers = std::vector<double>;

Tensor rms_norm_op(const Tensor& x, const Tensor& weight, double epsilon,
                   const Optional& residual) {
  const Input input = Input::of("rms_norm: x", x);
  const auto shape = shape_like("x", x, input.view.shape[1]);
  check_shape("rms_norm: weight", weight, {shape.back()});
  std::optional<Input> added;
  if (residual) {
    check_shape("rms_norm: residual", *residual, shape);
    added = Input::of("rms_norm: residual", *residual);
  }
  Tensor out = allocate(shape, input.view.dtype, input.view.device);
  rms_norm(input.view, Input::of("rms_norm: weight", weight).vector(), static_cast<float>(epsilon),
           result_rows("out", out), added ? std::optional(added->view) : std::nullopt,
           current_stream(input.view.device));
  return out;
}

// The arguments that append_kv and append_and_attend share.
struct Appended {
  Appended(const Tensor& new_k, const Tensor& new_v, const Tensor& keys, const Tensor& values,
           const Tensor& new_slots, const Optional& q, const Optional& q_norm,
           const Optional& k_norm, const Optional& rotations, const Numbers& numbers)
      : k(input("append_kv: k", new_k)),
        v(input("append_kv: v", new_v)),
        k_cache(to_view("append_kv: k_cache", keys)),
        v_cache(to_view("append_kv: v_cache", values)),
        slots(to_view("append_kv: slots", new_slots)),
        options{to_view("append_kv: q", q),
                optional("append_kv: q_norm", q_norm),
                optional("append_kv: k_norm", k_norm),
                static_cast<float>(numbers.at(0)),
                optional("append_kv: rotations", rotations),
                static_cast<float>(numbers.at(1)),
                static_cast<float>(numbers.at(2))} {}

  TensorView input(const char* name, const Tensor& tensor) {
    return to_view(name, owners.emplace_back(with_aligned_heads(tensor)));
  }

  std::optional<TensorView> optional(const char* name, const Optional& tensor) {
    return tensor ? std::optional(input(name, *tensor)) : std::nullopt;
  }

  std::vector<Tensor> owners;
  TensorView k;
  TensorView v;
  MutableTensorView k_cache;
  MutableTensorView v_cache;
  TensorView slots;
  AppendOptions options;
};

// `numbers` has epsilon, k_scale and v_scale.
void append_kv_op(const Tensor& k, const Tensor& v, const Tensor& k_cache, const Tensor& v_cache,
                  const Tensor& slots, const Optional& q, const Optional& q_norm,
                  const Optional& k_norm, const Optional& rotations, const Numbers& numbers) {
  const Appended call(k, v, k_cache, v_cache, slots, q, q_norm, k_norm, rotations, numbers);
  append_kv(call.k, call.v, call.k_cache, call.v_cache, call.slots, call.options,
            current_stream(call.k.device));
}

// Here it goes on with the soft cap and, if there is one, the scale.
Tensor append_and_attend_op(const Tensor& k, const Tensor& v, const Tensor& k_cache,
                            const Tensor& v_cache, const Tensor& slots, const Tensor& q,
                            const Optional& q_norm, const Optional& k_norm,
                            const Optional& rotations, const Numbers& numbers,
                            const Tensor& kv_lens, const Tensor& page_table,
                            const Optional& q_starts, int64_t max_q_len, int64_t window,
                            bool is_settled) {
  const Appended call(k, v, k_cache, v_cache, slots, q, q_norm, k_norm, rotations, numbers);
  const Device device = call.k.device;
  AttentionOptions options{.batch = {.kv_lens = to_view("attention: kv_lens", kv_lens),
                                     .page_table = to_view("attention: page_table", page_table),
                                     .q_starts = to_view("attention: q_starts", q_starts),
                                     .max_q_len = max_q_len,
                                     .is_settled = is_settled},
                           .mask = {.causal = true, .window = window},
                           .softcap = static_cast<float>(numbers.at(3)),
                           .k_scale = {call.options.k_scale},
                           .v_scale = {call.options.v_scale}};
  if (numbers.size() > 4) options.scale = Scale{static_cast<float>(numbers[4])};
  const Optional workspace = allocate_workspace(attention_workspace_bytes(call.v), device);
  options.workspace = to_view("attention: workspace", workspace);
  Tensor out = allocate({q.sizes().begin(), q.sizes().end()}, call.k.dtype, device);
  append_and_attend(call.k, call.v, call.k_cache, call.v_cache, call.slots, call.options,
                    to_view("out", out), options, current_stream(device));
  return out;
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
  library.def("rms_norm(Tensor x, Tensor weight, float epsilon, Tensor? residual) -> Tensor");
  library.def(
      "append_kv(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, "
      "Tensor(c!)? q, Tensor? q_norm, Tensor? k_norm, Tensor? rotations, float[] numbers) -> ()");
  library.def(
      "append_and_attend(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, "
      "Tensor(c!) q, Tensor? q_norm, Tensor? k_norm, Tensor? rotations, float[] numbers, Tensor "
      "kv_lens, Tensor page_table, Tensor? q_starts, int max_q_len, int window, bool is_settled) "
      "-> Tensor");
  library.def(
      "sample(Tensor logits, Tensor? marks, float penalty, Tensor? noise, float temperature, int "
      "top_k, float top_p, Tensor(a!) tokens) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(nybble, CompositeExplicitAutograd, library) {
  library.impl("rms_norm", TORCH_BOX(&rms_norm_op));
  library.impl("append_kv", TORCH_BOX(&append_kv_op));
  library.impl("append_and_attend", TORCH_BOX(&append_and_attend_op));
  library.impl("sample", TORCH_BOX(&sample_op));
}

}  // namespace nybble::ops
