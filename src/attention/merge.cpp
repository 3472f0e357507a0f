#include "attention/merge.h"

#include "attention/problem.h"
#include "runtime/check.h"
#include "runtime/for_each.h"

namespace nybble {

void merge_attention(const TensorView& parts, const TensorView& part_lses,
                     const MutableTensorView& out, const std::optional<MutableTensorView>& lse,
                     Stream stream) {
  constexpr Checker kCheck("merge_attention");
  const Device device = parts.device;
  kCheck.rank("parts", parts, 4);
  const auto [count, tokens, heads, dv] = parts.shape;
  kCheck.that(dv % 8 == 0 && dv <= attn::kMlaValueSize, "parts has the head size ", dv,
              ", but it must be a multiple of 8 up to ", attn::kMlaValueSize);
  kCheck.that(
      std::max({count, tokens, heads}) <= attn::kMaxLength && tokens * heads <= attn::kMaxLength,
      "parts has shape ", Shape(parts), ", but may have at most ", attn::kMaxLength,
      " parts and rows");
  kCheck.rows("parts", parts, Shape(parts), {DType::kFloat16, DType::kBFloat16, DType::kFloat32},
              device);
  kCheck.tensor("part_lses", part_lses, {count, tokens, heads}, {DType::kFloat32}, device);
  kCheck.rows("out", out, {tokens, heads, dv},
              {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat8E4M3}, device);
  kCheck.aligned_rows("out", out, 4);
  if (lse) {
    kCheck.rows("lse", *lse, {tokens, heads}, {DType::kFloat32}, device);
  }
  kCheck.results({{"out", out}, {"lse", lse}}, {{"parts", parts}, {"part_lses", part_lses}});
  require_backend(kCheck.op(), device);

  attn::MergeResults merge{attn::heads_of(parts, false),
                           attn::heads_of(part_lses, false),
                           parts.dtype,
                           static_cast<int>(count),
                           static_cast<int>(heads),
                           static_cast<int>(dv / 4),
                           {}};
  merge.output.out = attn::heads_of(out, true);
  merge.output.dtype = out.dtype;
  if (lse) merge.output.lse = attn::heads_of(*lse, true);
  for_each(device, stream, tokens * heads * (dv / 4), merge);
}

}  // namespace nybble
