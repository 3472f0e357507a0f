#pragma once

#include <optional>
#include <string>

#include "nybble/tensor.h"

namespace nybble {

/// Where each sequence's queries and keys are. All are int32, and only kernels read them.
struct AttentionBatch {
  /// `[batch]`: the keys that each sequence has, those of its queries included. By default, all
  /// that it has room for.
  std::optional<TensorView> kv_lens{};

  /// `[batch, max_pages]`. k and v are then `[pages, page_size, kv_heads, d]`, and key j is in slot
  /// `j % page_size` of page `page_table[b, j / page_size]`. `page_size` is a power of two.
  std::optional<TensorView> page_table{};
  std::optional<TensorView> v_page_table{};  ///< If v's pages are not k's.

  /// `[batch + 1]`, rising. q is then `[tokens, heads, d]`, and sequence b has its tokens from
  /// `q_starts[b]` up to `q_starts[b + 1]`.
  std::optional<TensorView> q_starts{};
  std::optional<TensorView> kv_starts{};  ///< The same for k and v.

  /// With `q_starts`, the most queries that a sequence has, if known. It only steers the plan.
  int64_t max_q_len = 0;

  /// Lets short calls on Hopper read the lengths, the pages and the cache while earlier kernels
  /// still run. It promises that whatever wrote them has ended: a launch that is not a dependent
  /// one, such as any of torch's, has come since. `append_and_attend`'s own token does not count.
  bool is_settled = false;
};

/// Which keys a query sees: those that none of these hides. A sequence's last query has the
/// position of its last key.
struct AttentionMask {
  bool causal = false;  ///< Hides the keys after the query's position p.
  int64_t window = 0;   ///< If not 0, hides the keys up to `p - window`.
  int64_t chunk = 0;    ///< If not 0, a power of two. Hides the keys before `p / chunk * chunk`.

  /// int32 `[batch, max_q_len, words]`. Hides key `offset + t` from query i unless bit `t % 32` of
  /// `tree[b, i, t / 32]` is set.
  std::optional<TensorView> tree{};
  std::optional<TensorView>
      tree_offsets{};  ///< int32 `[batch]`. By default, the first query's position.
};

/// Makes `out` NVFP4: uint8, with two e2m1 codes a byte. Each 16 values share an e4m3 scale, and
/// are worth `code * scale / global_scale`.
struct Nvfp4Output {
  /// uint8 `[rows, columns]`, contiguous, in the swizzled layout that docs/attention.md gives.
  /// `rows` is a multiple of 128, and `columns` is `heads * dv / 16` rounded up to a multiple of 4.
  MutableTensorView scales;
  int64_t first_row = 0;  ///< The row of `scales` for the first token.
  Scale global_scale{};
};

struct AttentionOptions {
  AttentionBatch batch{};
  AttentionMask mask{};

  std::optional<Scale> scale{};  ///< Of the scores. By default, `1 / sqrt(d)`.
  float softcap = 0;             ///< If not 0, a score x becomes `softcap * tanh(x / softcap)`.
  std::optional<TensorView>
      sinks{};  ///< float32 `[heads]`: the score of one more key, with no value.

  // What a stored 1 is worth.
  Scale q_scale{};
  Scale k_scale{};
  Scale v_scale{};
  Scale out_scale{};

  // Further results. They have the shape of `out` without its last dimension, in float32.
  std::optional<MutableTensorView> lse{};  ///< log2 of Z, the sum of `exp(score)`.
  std::optional<MutableTensorView>
      stats{};  ///< With a last dimension of 2: the top score M, and `Z / exp(M)`.
  std::optional<Nvfp4Output> nvfp4{};

  /// Keeps to plans in which a sequence's bits do not depend on the others, or on its pages.
  bool batch_invariant = false;

  /// Scratch memory: a uint8 vector, aligned to 16, that may hold anything. With less than
  /// `attention_workspace_bytes`, no sequence is split over SMs: the call is slower and still
  /// right.
  std::optional<MutableTensorView> workspace{};
};

/// `out = softmax(scale * q @ k.T) @ v`, for each sequence and head.
///
/// q is `[batch, q_len, heads, d]`, k is `[batch, kv_len, kv_heads, d]`, v has `dv <= d` in place
/// of d, and `out` is `[batch, q_len, heads, dv]`; `options.batch` gives other forms. Each may have
/// any strides that keep a head's values contiguous and aligned to 8 of them.
///
/// q, k and v are all fp16 or all bf16, or k and v are e4m3 and q is any of the three. `out` is
/// fp16, bf16, fp32 or e4m3. A query that sees no key gives 0. A length or page that is out of
/// range throws on the CPU, and gives its sequence NaN on a GPU. The call allocates nothing on a
/// GPU and does not wait for `stream`.
void attention(const TensorView& q, const TensorView& k, const TensorView& v,
               const MutableTensorView& out, const AttentionOptions& options = {},
               Stream stream = nullptr);

/// The message that `attention` would throw for these arguments, or an empty string. It reads no
/// element, and never throws.
std::string why_attention_is_unsupported(const TensorView& q, const TensorView& k,
                                         const TensorView& v, const MutableTensorView& out,
                                         const AttentionOptions& options = {}) noexcept;

/// The workspace that `attention` can use. It grows with the SMs and with v's head size, and with
/// nothing else.
int64_t attention_workspace_bytes(const TensorView& v);

/// Combines the results of `attention` over disjoint sets of keys. Give sinks to one of those
/// calls.
///
/// `parts` is `[count, tokens, heads, dv]` in fp16, bf16 or fp32, and `part_lses` is float32
/// `[count, tokens, heads]`. `out` and `lse` lack the first dimension.
void merge_attention(const TensorView& parts, const TensorView& part_lses,
                     const MutableTensorView& out, const std::optional<MutableTensorView>& lse = {},
                     Stream stream = nullptr);

}  // namespace nybble
