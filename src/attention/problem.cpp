#include "attention/problem.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "runtime/check.h"
#include "runtime/gpu.h"

namespace nybble::attn {
namespace {

constexpr Checker kCheck("attention");
constexpr int kAlignment = 8;  // In values.

// Validates the arguments step by step, and fills in the problem.
class Builder {
 public:
  Builder(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& out,
          const AttentionOptions& options)
      : q_(q), k_(k), v_(v), out_(out), options_(options) {}

  Problem build() {
    problem_.device = q_.device;
    add_operands();
    add_lengths();
    add_caches();
    add_mask();
    add_scoring();
    add_output();
    check_overlaps();
    require_backend(kCheck.op(), q_.device);
    return problem_;
  }

 private:
  static int64_t from_end(const TensorView& view, int dim) { return view.shape[view.rank - dim]; }

  void check_values(const char* name, const TensorView& view, const Shape& shape,
                    std::initializer_list<DType> dtypes, int alignment = kAlignment) const {
    kCheck.rows(name, view, shape, dtypes, q_.device);
    kCheck.aligned_rows(name, view, alignment);
  }

  void add_operands() {
    const auto check_rank = [](const char* name, const TensorView& view, bool packed,
                               const char* starts) {
      kCheck.that(view.rank == (packed ? 3 : 4), name, " has ", view.rank,
                  " dimensions, but must have ", packed ? "3 with " : "4 without ", starts);
    };
    check_rank("q", q_, batch_.q_starts.has_value(), "q_starts");
    check_rank("k", k_, batch_.kv_starts.has_value(), "kv_starts");
    check_rank("v", v_, batch_.kv_starts.has_value(), "kv_starts");

    const int64_t d = from_end(q_, 1);
    const int64_t dv = from_end(v_, 1);
    const bool is_mla = d == kMlaKeySize && dv == kMlaValueSize;
    kCheck.that(is_mla || (d >= kAlignment && d <= kMaxHeadSize && d % kAlignment == 0),
                "q has the head size ", d, ", but it must be a multiple of 8 up to ", kMaxHeadSize,
                ", or ", kMlaKeySize, " with ", kMlaValueSize, " for v");
    kCheck.that(dv >= kAlignment && dv <= d && dv % kAlignment == 0, "v has the head size ", dv,
                ", but it must be a multiple of 8 up to q's, ", d);
    const int64_t heads = from_end(q_, 2);
    const int64_t kv_heads = from_end(k_, 2);
    kCheck.that(heads >= 1 && kv_heads >= 1 && heads % kv_heads == 0, "q has ", heads,
                " heads, but must have a positive multiple of k's ", kv_heads);

    constexpr DType kFp8 = DType::kFloat8E4M3;
    check_values("q", q_, Shape(q_), {DType::kFloat16, DType::kBFloat16, kFp8});
    q_.dtype == kFp8 ? check_values("k", k_, Shape(k_).with_last(d), {kFp8})
                     : check_values("k", k_, Shape(k_).with_last(d), {q_.dtype, kFp8});
    check_values("v", v_, Shape(k_).with_last(dv), {k_.dtype});

    const double tokens =
        static_cast<double>(q_.shape[0]) * static_cast<double>(q_.rank == 4 ? q_.shape[1] : 1);
    kCheck.that(std::max({q_.shape[0], from_end(q_, 3), heads}) <= kMaxLength &&
                    tokens * static_cast<double>(heads) <= kMaxLength,
                "q has shape ", Shape(q_), ", but may have at most ", kMaxLength,
                " heads in all its tokens");
    problem_.q = heads_of(q_, q_.rank == 3);
    problem_.q_dtype = q_.dtype;
    problem_.kv_dtype = k_.dtype;
    problem_.kv_heads = static_cast<int>(kv_heads);
    problem_.group = Divisor(static_cast<int>(heads / kv_heads));
    problem_.d = static_cast<int>(d);
    problem_.dv = static_cast<int>(dv);
    problem_.tokens = static_cast<int64_t>(tokens);
  }

  Integers integers(const char* name, const std::optional<TensorView>& view,
                    const Shape& shape) const {
    if (!view) return {};
    kCheck.tensor(name, *view, shape, {DType::kInt32}, q_.device);
    if (view->rank > 1) kCheck.contiguous_rows(name, *view);
    return {static_cast<const int32_t*>(view->data), view->strides[0], view->strides[1]};
  }

  void add_lengths() {
    const auto& starts = batch_.q_starts;
    const int64_t count = starts ? std::max<int64_t>(starts->shape[0], 1) - 1 : q_.shape[0];
    kCheck.that(count <= kMaxLength, "there are ", count, " sequences, but may be at most ",
                kMaxLength);
    kCheck.that(batch_.max_q_len >= 0, "max_q_len is ", batch_.max_q_len,
                ", but must be at least 0");
    sequences_.count = static_cast<int>(count);
    sequences_.q_room = static_cast<int>(from_end(q_, 3));
    sequences_.q_starts = integers("q_starts", starts, {count + 1});
    sequences_.kv_starts = integers("kv_starts", batch_.kv_starts, {count + 1});
    sequences_.kv_lens = integers("kv_lens", batch_.kv_lens, {count});
    problem_.is_invariant = options_.batch_invariant;
    problem_.is_settled = batch_.is_settled;
    const bool is_known = starts && batch_.max_q_len > 0;
    problem_.max_q_len = static_cast<int>(
        std::min<int64_t>(is_known ? batch_.max_q_len : INT_MAX, sequences_.q_room));
  }

  void add_caches() {
    const int64_t count = sequences_.count;
    const auto& table = batch_.page_table;
    kCheck.that(!table || !batch_.kv_starts, "page_table and kv_starts exclude each other");
    kCheck.that(table || !batch_.v_page_table, "v_page_table is given, but page_table is not");
    Cache cache;
    int64_t room = from_end(k_, 3);
    if (table) {
      kCheck.that(std::has_single_bit(static_cast<uint64_t>(room)) && room <= kMaxLength,
                  "k has pages of ", room, " keys, but that must be a power of two");
      kCheck.that(table->rank == 2, "page_table has ", table->rank, " dimensions, but must have 2");
      cache.table = integers("page_table", table, {count, table->shape[1]});
      cache.page_shift = std::countr_zero(static_cast<uint64_t>(room));
      room *= std::min<int64_t>(table->shape[1], INT_MAX);
    } else if (!batch_.kv_starts) {
      kCheck.that(k_.shape[0] == count, "k has ", k_.shape[0], " sequences, but q has ", count);
    }
    kCheck.that(room <= kMaxLength, "a sequence has room for ", room,
                " keys, but may have at most ", kMaxLength);
    sequences_.kv_room = static_cast<int>(room);
    cache.pages = static_cast<int>(table ? std::min<int64_t>(k_.shape[0], INT_MAX) : count);

    const auto cache_of = [&](const TensorView& view) {
      cache.heads = heads_of(view, view.rank == 3);
      cache.row_bytes = static_cast<int>(from_end(view, 1)) * size_of(view.dtype);
      return cache;
    };
    problem_.k = cache_of(k_);
    if (batch_.v_page_table)
      cache.table = integers("v_page_table", batch_.v_page_table, Shape(table.value()));
    problem_.v = cache_of(v_);
    problem_.v_is_k = !batch_.v_page_table && problem_.v.heads == problem_.k.heads;
  }

  void add_mask() {
    const auto& [causal, window, chunk, tree, offsets] = options_.mask;
    kCheck.that(window >= 0, "window is ", window, ", but must be at least 0");
    kCheck.that(chunk == 0 || (chunk > 0 && std::has_single_bit(static_cast<uint64_t>(chunk))),
                "chunk is ", chunk, ", but must be a power of two");
    kCheck.that(tree || !offsets, "tree_offsets is given, but there is no tree mask");
    sequences_.causal = causal;
    if (window > 0) sequences_.window = static_cast<int>(std::min<int64_t>(window, kMaxLength));
    sequences_.chunk_mask = -static_cast<int>(std::min<int64_t>(chunk, kMaxLength));
    if (!tree) return;

    constexpr int kMaxWords = 1 << 20;
    const int64_t rows = tree->shape[1];
    const int64_t words = tree->shape[2];
    kCheck.that(tree->rank == 3, "the tree mask has ", tree->rank, " dimensions, but must have 3");
    kCheck.that(words >= 1 && words <= kMaxWords, "the tree mask has ", words,
                " words a query, but must have 1 to ", kMaxWords);
    sequences_.tree =
        integers("the tree mask", tree,
                 {sequences_.count, batch_.q_starts ? rows : sequences_.q_room, words});
    sequences_.tree_offsets = integers("tree_offsets", offsets, {sequences_.count});
    sequences_.tree_rows = static_cast<int>(std::min<int64_t>(rows, INT_MAX));
    sequences_.tree_words = static_cast<int>(words);
    problem_.max_q_len = std::min(problem_.max_q_len, sequences_.tree_rows);
  }

  void multiply(Factor& factor, const char* name, const Scale& scale) const {
    if (!scale.tensor) {
      kCheck.that(std::isfinite(scale.value), name, " is ", scale.value, ", but must be finite");
      factor.value *= scale.value;
      return;
    }
    scale.tensor->rank == 0 ? kCheck.tensor(name, *scale.tensor, {}, {DType::kFloat32}, q_.device)
                            : kCheck.tensor(name, *scale.tensor, {1}, {DType::kFloat32}, q_.device);
    *std::find(factor.terms, factor.terms + Factor::kMaxTerms, nullptr) =
        static_cast<const float*>(scale.tensor->data);
  }

  void add_scoring() {
    const float cap = options_.softcap;
    kCheck.that(cap >= 0 && std::isfinite(cap), "softcap is ", cap,
                ", but must be finite and at least 0");
    Scoring& scoring = problem_.scoring;
    scoring.cap = cap * kLog2E;
    scoring.scale.value = cap > 0 ? 1 / cap : kLog2E;
    multiply(scoring.scale, "scale",
             options_.scale.value_or(Scale{1 / std::sqrt(static_cast<float>(problem_.d))}));
    multiply(scoring.scale, "q_scale", options_.q_scale);
    multiply(scoring.scale, "k_scale", options_.k_scale);
  }

  Heads statistic(const char* name, const std::optional<MutableTensorView>& view,
                  const Shape& shape) const {
    if (!view) return {};
    kCheck.rows(name, *view, shape, {DType::kFloat32}, q_.device);
    return heads_of(*view, q_.rank == 3);
  }

  void add_output() {
    Output& output = problem_.output;
    if (options_.nvfp4) {
      add_nvfp4(*options_.nvfp4);
    } else {
      check_values("out", out_, Shape(q_).with_last(problem_.dv),
                   {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat8E4M3},
                   out_.dtype == DType::kFloat32 ? 4 : kAlignment);
    }
    output.out = heads_of(out_, q_.rank == 3);
    output.dtype = out_.dtype;
    output.lse = statistic("lse", options_.lse, Shape(q_).without_last());
    output.stats = statistic("stats", options_.stats, Shape(q_).with_last(2));
    if (const auto& sinks = options_.sinks) {
      kCheck.rows("sinks", *sinks, {from_end(q_, 2)}, {DType::kFloat32}, q_.device);
      output.sinks = static_cast<const float*>(sinks->data);
    }
    multiply(output.v_scale, "v_scale", options_.v_scale);
    multiply(output.out_scale, "out_scale", options_.out_scale);
    kCheck.that(output.out_scale.value != 0, "out_scale is 0, but must not be");
    output.v_scale.value /= std::exchange(output.out_scale.value, 1);
    output.is_plain = !options_.sinks && !options_.lse && !options_.stats &&
                      !options_.v_scale.tensor && !options_.out_scale.tensor;
  }

  void add_nvfp4(const Nvfp4Output& nvfp4) {
    const auto& [scales, first_row, global_scale] = nvfp4;
    kCheck.that(problem_.dv % Output::kBlockCols == 0, "v has the head size ", problem_.dv,
                ", but NVFP4 needs a multiple of ", Output::kBlockCols);
    check_values("out", out_, Shape(q_).with_last(problem_.dv / 2), {DType::kUInt8}, 2);
    Output& output = problem_.output;
    output.head_blocks = problem_.dv / Output::kBlockCols;
    const int64_t columns = round_up(from_end(q_, 2) * output.head_blocks, 4);
    const int64_t rows = round_up(scales.shape[0], 128);
    kCheck.tensor("the block scales", scales, {rows, columns}, {DType::kUInt8}, q_.device);
    kCheck.that(columns <= INT_MAX &&
                    (rows == 0 || (scales.strides[0] == columns && scales.strides[1] == 1)),
                "the block scales must be contiguous");
    kCheck.that(first_row >= 0 && first_row <= rows - problem_.tokens, "the block scales have ",
                rows, " rows, so they cannot hold ", problem_.tokens, " tokens from row ",
                first_row);
    output.block_scales = static_cast<uint8_t*>(scales.data);
    output.padded_blocks = static_cast<int>(columns);
    output.first_row = first_row;
    output.sequence_rows = q_.rank == 4 ? sequences_.q_room : 0;
    multiply(output.global_scale, "global_scale", global_scale);
  }

  void check_overlaps() const {
    std::optional<TensorView> block_scales;
    if (options_.nvfp4) block_scales = options_.nvfp4->scales;
    const std::initializer_list<Checker::Named> results = {{"out", out_},
                                                           {"lse", options_.lse},
                                                           {"stats", options_.stats},
                                                           {"the block scales", block_scales}};
    const std::initializer_list<Checker::Named> inputs = {{"q", q_}, {"k", k_}, {"v", v_}};
    kCheck.results(results, inputs);
    if (!options_.workspace) return;
    for (const auto operands : {results, inputs})
      kCheck.workspace(*options_.workspace, q_.device, operands);
  }

  const TensorView& q_;
  const TensorView& k_;
  const TensorView& v_;
  const TensorView& out_;
  const AttentionOptions& options_;
  const AttentionBatch& batch_ = options_.batch;
  Problem problem_;
  Sequences& sequences_ = problem_.sequences;
};

}  // namespace

Heads heads_of(const TensorView& view, bool is_packed) {
  const auto stride = [&](int dim) {
    return dim >= 0 && view.shape[dim] > 1 ? view.strides[dim] * size_of(view.dtype) : 0;
  };
  const int token = is_packed ? 0 : 1;
  return {static_cast<char*>(const_cast<void*>(view.data)), stride(token - 1), stride(token),
          stride(token + 1)};
}

Problem make_problem(const TensorView& q, const TensorView& k, const TensorView& v,
                     const MutableTensorView& out, const AttentionOptions& options) {
  return Builder(q, k, v, out, options).build();
}

}  // namespace nybble::attn
