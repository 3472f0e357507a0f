#include "layers/append.h"

#include "device/for_each_team.h"
#include "nybble/decoder.h"

namespace nybble {
namespace {

constexpr Checker kCheck("append_kv");
constexpr int kMaxHeadSize = 256;
constexpr int kMaxHeads = 1 << 30;  // Over all tokens.
using enum DType;

void check_heads(const char* name, const TensorView& view, const Shape& shape,
                 std::initializer_list<DType> dtypes, Device device) {
  kCheck.rows(name, view, shape, dtypes, device);
  kCheck.aligned_rows(name, view, 4);
}

void validate(const TensorView& k, const TensorView& v, const TensorView& k_cache,
              const TensorView& v_cache, const TensorView& slots, const AppendOptions& options) {
  kCheck.rank("k", k, 3);
  kCheck.rank("k_cache", k_cache, 4);
  const auto [tokens, kv_heads, d, unused] = k.shape;
  const Device device = k.device;
  kCheck.that(d % 8 == 0 && d >= 8 && d <= kMaxHeadSize, "k has the head size ", d,
              ", but it must be a multiple of 8 up to ", kMaxHeadSize);
  check_heads("k", k, Shape(k), {kFloat16, kBFloat16}, device);
  check_heads("v", v, Shape(k), {k.dtype}, device);
  check_heads("k_cache", k_cache, {k_cache.shape[0], k_cache.shape[1], kv_heads, d},
              {k.dtype, kFloat8E4M3}, device);
  check_heads("v_cache", v_cache, Shape(k_cache), {k_cache.dtype}, device);
  kCheck.tensor("slots", slots, {tokens}, {kInt32}, device);

  const auto& [q, q_norm, k_norm, epsilon, rotations, k_scale, v_scale] = options;
  if (q) check_heads("q", *q, {tokens, q->shape[1], d}, {k.dtype}, device);
  kCheck.that(q || !q_norm, "q_norm is given, but q is not");
  if (q_norm) check_heads("q_norm", *q_norm, {d}, {k.dtype}, device);
  if (k_norm) check_heads("k_norm", *k_norm, {d}, {k.dtype}, device);
  if (rotations) check_heads("rotations", *rotations, {tokens, d}, {kFloat32}, device);
  layers::check_epsilon(kCheck, epsilon);
  kCheck.invertible("k_scale", k_scale);
  kCheck.invertible("v_scale", v_scale);

  const int64_t heads = 2 * kv_heads + (q ? q->shape[1] : 0);
  kCheck.that(
      std::max({tokens, heads, k_cache.shape[1]}) <= kMaxHeads && tokens * heads <= kMaxHeads,
      "there are ", tokens, " tokens of ", heads, " heads and pages of ", k_cache.shape[1],
      ", but the heads in all and a page's slots must be at most ", kMaxHeads);
  kCheck.results({{"q", q}, {"k_cache", k_cache}, {"v_cache", v_cache}},
                 {{"k", k},
                  {"v", v},
                  {"slots", slots},
                  {"q_norm", q_norm},
                  {"k_norm", k_norm},
                  {"rotations", rotations}});
  require_backend(kCheck.op(), device);
}

}  // namespace

layers::AppendHeads layers::AppendHeads::of(const TensorView& k, const TensorView& v,
                                            const MutableTensorView& k_cache,
                                            const MutableTensorView& v_cache,
                                            const TensorView& slots, const AppendOptions& options) {
  validate(k, v, k_cache, v_cache, slots, options);
  const MutableTensorView q = options.q.value_or(MutableTensorView{});
  const auto q_heads = static_cast<int>(q.shape[1]);
  const auto kv_heads = static_cast<int>(k.shape[1]);
  const int heads = q_heads + 2 * kv_heads;
  const auto data = [](const std::optional<TensorView>& view) {
    return view ? view->data : nullptr;
  };
  const bool turns = options.rotations.has_value();
  return {.sets = {{q, q, data(options.q_norm), 1, 0, turns},
                   {k, k_cache, data(options.k_norm), 1 / options.k_scale, q_heads, turns},
                   {v, v_cache, nullptr, 1 / options.v_scale, q_heads + kv_heads, false}},
          .slots = slots,
          .rotations = options.rotations.value_or(TensorView{}),
          .epsilon = options.epsilon,
          .heads = Divisor(std::max(heads, 1)),
          .page_size = Divisor(std::max(static_cast<int>(k_cache.shape[1]), 1)),
          .room = k_cache.shape[0] * k_cache.shape[1],
          .half_quads = static_cast<int>(k.shape[2] / 8)};
}

void layers::AppendHeads::run(Stream stream) const {
  const TensorView& k = sets[1].source;
  const auto threads = static_cast<int>(std::bit_ceil(static_cast<unsigned>(half_quads)));
  const int64_t count = k.shape[0] * (sets[2].first + k.shape[1]);
  dispatch_half(k.dtype, [&]<class T>() {
    for_each_team(k.device, stream, count, threads, Append<T>{*this});
  });
}

void append_kv(const TensorView& k, const TensorView& v, const MutableTensorView& k_cache,
               const MutableTensorView& v_cache, const TensorView& slots,
               const AppendOptions& options, Stream stream) {
  layers::AppendHeads::of(k, v, k_cache, v_cache, slots, options).run(stream);
}

}  // namespace nybble
