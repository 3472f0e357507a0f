// What a decoder needs beside `linear` and `attention`. No call allocates or waits for `stream`.
#pragma once

#include <optional>

#include "nybble/attention.h"
#include "nybble/tensor.h"

namespace nybble {

/// `out = x * weight / sqrt(mean(x * x) + epsilon) + residual` for each row, in fp32 and rounded
/// once.
///
/// `x`, `residual` and `out` are `[m, k]` with contiguous rows, and `weight` is `[k]`. All are
/// fp16, all bf16 or all fp32. `out` overlaps no input.
void rms_norm(const TensorView& x, const TensorView& weight, float epsilon,
              const MutableTensorView& out, const std::optional<TensorView>& residual = {},
              Stream stream = nullptr);

/// What happens to heads before they are stored, in this order and in fp32.
struct AppendOptions {
  /// `[tokens, heads, d]`. Its heads are treated like those of k, in place.
  std::optional<MutableTensorView> q{};

  // `[d]`: the weights of an `rms_norm` over each head.
  std::optional<TensorView> q_norm{};
  std::optional<TensorView> k_norm{};
  float epsilon = 1e-6F;

  /// RoPE. float32 `[tokens, d]`: a token's d / 2 cosines, then its sines. Value j of a head turns
  /// with value `j + d / 2`.
  std::optional<TensorView> rotations{};

  // What a stored 1 is worth.
  float k_scale = 1;
  float v_scale = 1;
};

/// Writes new tokens' keys and values, `[tokens, kv_heads, d]` in fp16 or bf16, to a cache.
///
/// The caches are `[pages, page_size, kv_heads, d]`, in k's dtype or in e4m3, which saturates.
/// `slots`, int32 `[tokens]`, has `page * page_size + slot` for each token. One outside the cache,
/// such as -1, stores nothing. Heads are laid out as for `attention`, and d is at most 256.
void append_kv(const TensorView& k, const TensorView& v, const MutableTensorView& k_cache,
               const MutableTensorView& v_cache, const TensorView& slots,
               const AppendOptions& options = {}, Stream stream = nullptr);

/// `append_kv`, then `attention` of `append.q` over the caches. For a few sequences with one new
/// token each, Hopper does both in one launch. Afterwards q may hold anything.
///
/// `out` is shaped like q. Without `options.batch.q_starts`, each token is a sequence. No sequence
/// may read another's new token. The caches' scales belong in both sets of options.
void append_and_attend(const TensorView& k, const TensorView& v, const MutableTensorView& k_cache,
                       const MutableTensorView& v_cache, const TensorView& slots,
                       const AppendOptions& append, const MutableTensorView& out,
                       const AttentionOptions& options = {}, Stream stream = nullptr);

/// What happens to logits, in this order.
struct SampleOptions {
  static constexpr uint8_t kRepeated = 1;
  static constexpr uint8_t kBanned = 2;

  /// uint8, shaped like the logits: a sum of those flags for each.
  std::optional<TensorView> marks{};
  float repetition_penalty = 1;  ///< Divides a repeated logit above 0, and multiplies one below.

  /// float32, shaped like the logits: fresh draws from the exponential distribution. Without them
  /// the largest logit wins, and what follows has no effect.
  std::optional<TensorView> noise{};
  float temperature = 1;
  int64_t top_k = 0;  ///< If not 0, keeps so many of the largest logits, and their equals.
  float top_p = 1;    ///< Keeps the fewest largest ones that have this probability, likewise.
};

/// Picks a token for each row of `logits`, `[batch, vocabulary]` in fp16, bf16 or fp32 with
/// contiguous rows: the one whose probability over its noise is largest. `tokens` is int32
/// `[batch]`. The first of equals wins, and NaN counts as the largest logit.
void sample(const TensorView& logits, const MutableTensorView& tokens,
            const SampleOptions& options = {}, Stream stream = nullptr);

}  // namespace nybble
