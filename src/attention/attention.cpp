#include "nybble/attention.h"

#include <algorithm>

#include "attention/cpu.h"
#include "attention/launch.h"
#include "attention/shares.h"
#include "nybble/decoder.h"
#include "runtime/check.h"

namespace nybble {

namespace {

void run(const attn::Problem& problem, const layers::AppendHeads* append,
         [[maybe_unused]] const AttentionOptions& options, Stream stream) {
  const bool is_empty = problem.tokens == 0 || problem.sequences.count == 0;
  if constexpr (kBuiltWithCuda) {
    if (problem.device.is_cuda() && !is_empty)
      return attn::run_on_gpu(problem, append, bytes_of(options.workspace), stream);
  }
  if (append != nullptr) append->run(stream);
  if (!is_empty) attn::run_on_cpu(problem);
}

// `[tokens, heads, d]` as `[tokens, 1, heads, d]`, unless tokens are packed.
MutableTensorView as_queries(MutableTensorView view, const AttentionOptions& options) {
  if (options.batch.q_starts || view.rank != 3) return view;
  const auto [tokens, heads, d, unused] = view.shape;
  const auto strides = view.strides;
  return {view.data,
          view.dtype,
          view.device,
          4,
          {tokens, 1, heads, d},
          {strides[0], 0, strides[1], strides[2]}};
}

}  // namespace

void attention(const TensorView& q, const TensorView& k, const TensorView& v,
               const MutableTensorView& out, const AttentionOptions& options, Stream stream) {
  run(attn::make_problem(q, k, v, out, options), nullptr, options, stream);
}

void append_and_attend(const TensorView& k, const TensorView& v, const MutableTensorView& k_cache,
                       const MutableTensorView& v_cache, const TensorView& slots,
                       const AppendOptions& append, const MutableTensorView& out,
                       const AttentionOptions& options, Stream stream) {
  constexpr Checker kCheck("append_and_attend");
  if (!append.q) kCheck.fail("q is not given");
  const auto job = layers::AppendHeads::of(k, v, k_cache, v_cache, slots, append);
  const attn::Problem problem = attn::make_problem(as_queries(*append.q, options), k_cache, v_cache,
                                                   as_queries(out, options), options);
  kCheck.results({{"out", out}, {"workspace", options.workspace}},
                 {{"k", k}, {"v", v}, {"slots", slots}, {"rotations", append.rotations}});
  run(problem, &job, options, stream);
}

std::string why_attention_is_unsupported(const TensorView& q, const TensorView& k,
                                         const TensorView& v, const MutableTensorView& out,
                                         const AttentionOptions& options) noexcept {
  try {
    attn::make_problem(q, k, v, out, options);
  } catch (const std::exception& error) {
    return error.what();
  }
  return "";
}

int64_t attention_workspace_bytes([[maybe_unused]] const TensorView& v) {
  if constexpr (kBuiltWithCuda) {
    if (!v.device.is_cuda() || v.rank < 1 || v.rank > TensorView::kMaxRank) return 0;
    const auto dv = std::clamp<int64_t>(v.shape[v.rank - 1], 0, attn::kMlaValueSize);
    return attn::workspace_bytes(static_cast<int>(dv), gpu_info(v.device));
  }
  return 0;
}

}  // namespace nybble
