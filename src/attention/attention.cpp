#include "nybble/attention.h"

#include <algorithm>

#include "attention/cpu.h"
#include "attention/launch.h"
#include "attention/shares.h"
#include "runtime/check.h"

namespace nybble {

void attention(const TensorView& q, const TensorView& k, const TensorView& v,
               const MutableTensorView& out, const AttentionOptions& options,
               [[maybe_unused]] Stream stream) {
  const attn::Problem problem = attn::make_problem(q, k, v, out, options);
  if (problem.tokens == 0 || problem.sequences.count == 0) return;
  if constexpr (kBuiltWithCuda) {
    if (problem.device.is_cuda())
      return attn::run_on_gpu(problem, bytes_of(options.workspace), stream);
  }
  attn::run_on_cpu(problem);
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
