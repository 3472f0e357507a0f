// A validated call of `attention`, in the form that planners and kernels take.
//
// The queries that share a KV head form a matrix, with a row for each head of each token.
#pragma once

#include "attention/output.h"
#include "nybble/attention.h"

namespace nybble::attn {

inline constexpr int kMaxHeadSize = 256;
inline constexpr int kMlaKeySize = 576;
inline constexpr int kMlaValueSize = 512;

/// The most keys in a sequence, and the most rows in a call.
inline constexpr int kMaxLength = 1 << 30;

/// How a product of a query and a key becomes a score, in powers of two.
struct Scoring {
  Factor scale;   ///< From the product to the score, or with a cap to the argument of its tanh.
  float cap = 0;  ///< Or 0.

  NYBBLE_HD float capped(float scaled) const {
    return cap - 2 * cap * quick_reciprocal(1 + quick_exp2(2 * kLog2E * scaled));
  }
};

struct Problem {
  Sequences sequences;
  Heads q;
  Cache k;
  Cache v;
  Scoring scoring;
  Output output;

  Device device;
  DType q_dtype = DType::kBFloat16;
  DType kv_dtype = DType::kBFloat16;
  int kv_heads = 0;
  Divisor group;  ///< Query heads for each KV head.
  int d = 0;
  int dv = 0;
  bool v_is_k = false;      ///< Whether each value is the start of its key.
  bool is_settled = false;  ///< As in AttentionBatch.
  bool is_invariant = false;
  int64_t tokens = 0;  ///< Queries in all.
  int max_q_len = 0;   ///< A bound, or the caller's word.

  /// The rows of a sequence, or a guess at them.
  int typical_rows() const {
    const int64_t mean = ceil_div<int64_t>(tokens, larger(sequences.count, 1));
    return static_cast<int>(smaller<int64_t>(max_q_len, 2 * mean - 1)) * group.value();
  }

  NYBBLE_HD int rows(const Sequence& sequence) const {
    return sequence.queries.count * group.value();
  }

  NYBBLE_HD Query query(const Sequence& sequence, int kv_head, int row) const {
    return {sequence.index, sequence.queries.first + row / group,
            kv_head * group.value() + row % group};
  }

  NYBBLE_HD const char* q_row(Query at) const { return q.at(at.sequence, at.token, at.head); }

  NYBBLE_HD Range keys_of(const Sequence& sequence, Range some_rows) const {
    return sequences.visible_to_any(sequence, some_rows.first / group,
                                    (some_rows.first + some_rows.count - 1) / group);
  }

  /// Keys that each of those rows sees.
  NYBBLE_HD Range certain_keys_of(const Sequence& sequence, Range some_rows) const {
    const int begin = sequences.visible(sequence, some_rows.last() / group).begin;
    const int end = sequences.visible(sequence, some_rows.first / group).certain_end();
    return {begin, larger(end - begin, 0)};
  }
};

/// Checks all arguments of `attention`.
Problem make_problem(const TensorView& q, const TensorView& k, const TensorView& v,
                     const MutableTensorView& out, const AttentionOptions& options);

/// Sees `[outer, token, head, ...]` as Heads. Packed tokens have no outer dimension.
Heads heads_of(const TensorView& view, bool is_packed);

}  // namespace nybble::attn
