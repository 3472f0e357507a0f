// Attention on the CPU. A job is a few rows of one KV head. It converts a few keys at a time to
// fp32.
#include "attention/cpu.h"

#include <algorithm>
#include <vector>

#include "runtime/check.h"
#include "runtime/cpu_vectors.h"

namespace nybble::attn {
namespace {

constexpr Checker kCheck("attention");
constexpr int kJobRows = 16;
constexpr int kStepKeys = kLanes;

struct Work {
  Sequence sequence;
  int kv_head = 0;
  Range rows;
};

class Job {
  using Row = Floats[kMlaKeySize / kLanes];

 public:
  NYBBLE_HD Job(const Problem& problem, const Work& work) : problem_(problem), work_(work) {}

  NYBBLE_HD void run() {
    for (int row = 0; row < work_.rows.count; ++row) {
      convert(queries_[row], problem_.q_row(query(row)), problem_.q_dtype, problem_.d);
      std::fill_n(sums_[row], problem_.dv / kLanes, Floats{});
    }
    const Range keys = problem_.keys_of(work_.sequence, work_.rows);
    for (int done = 0; done < keys.count; done += kStepKeys) {
      const Range step{keys.first + done, std::min(kStepKeys, keys.count - done)};
      const int later = done + 2 * kStepKeys;
      prefetch({keys.first + later, std::min(kStepKeys, keys.count - later)});
      load(keys_, problem_.k, step, problem_.d);
      if (!problem_.v_is_k) load(values_, problem_.v, step, problem_.dv);
      for (int row = 0; row < work_.rows.count; ++row) attend(row, step);
    }
    for (int row = 0; row < work_.rows.count; ++row) store(row);
  }

 private:
  NYBBLE_HD Query query(int row) const {
    return problem_.query(work_.sequence, work_.kv_head, work_.rows.first + row);
  }

  template <class T>
  NYBBLE_HD static void convert(Row& row, const char* source, int count) {
    auto* values = reinterpret_cast<float*>(row);
    for (int i = 0; i < count; ++i) values[i] = reinterpret_cast<const T*>(source)[i].value();
  }

  NYBBLE_HD static void convert(Row& row, const char* source, DType dtype, int count) {
    if (dtype == DType::kFloat16) return convert<Float16>(row, source, count);
    if (dtype == DType::kBFloat16) return convert<BFloat16>(row, source, count);
    convert<E4M3>(row, source, count);
  }

  // One head's rows lie too far apart for the processor to foresee.
  NYBBLE_HD void prefetch(Range step) const {
    for (const Cache* cache : {&problem_.k, &problem_.v}) {
      for (int key = step.first; key <= step.last(); ++key) {
        const char* row =
            cache->row(work_.sequence, cache->page_of(work_.sequence, key), key, work_.kv_head);
        for (int byte = 0; byte < cache->row_bytes; byte += 64) __builtin_prefetch(row + byte);
      }
    }
  }

  // Keys past the step's end repeat its last one, and get no weight.
  NYBBLE_HD void load(Row (&rows)[kStepKeys], const Cache& cache, Range step, int size) const {
    for (int i = 0; i < kStepKeys; ++i) {
      const int key = step.first + std::min(i, step.count - 1);
      const int page = cache.page_of(work_.sequence, key);
      convert(rows[i], cache.row(work_.sequence, page, key, work_.kv_head), problem_.kv_dtype,
              size);
    }
  }

  NYBBLE_HD void attend(int row, Range step) {
    Floats products[kStepKeys] = {};
    for (int col = 0; col < problem_.d / kLanes; ++col) {
#pragma GCC unroll 8
      for (int i = 0; i < kStepKeys; ++i) products[i] += queries_[row][col] * keys_[i][col];
    }
    const VisibleKeys visible =
        problem_.sequences.visible(work_.sequence, (work_.rows.first + row) / problem_.group);
    float scores[kStepKeys];
    Weights& weights = weights_[row];
    float top = weights.top;
    for (int i = 0; i < kStepKeys; ++i) {
      const float scaled = add_lanes(products[i]) * scale_;
      scores[i] = problem_.scoring.cap > 0 ? problem_.scoring.capped(scaled) : scaled;
      if (i >= step.count || !visible.has(step.first + i)) scores[i] = -INFINITY;
      top = std::max(top, scores[i]);
    }
    const float kept = Weights::shift(weights.top, top);
    float sum = 0;
    for (float& score : scores) sum += score = Weights::shift(score, top);
    weights = {top, weights.sum * kept + sum};

    const Row* values = problem_.v_is_k ? keys_ : values_;
    for (int col = 0; col < problem_.dv / kLanes; ++col) {
      Floats added = {};
#pragma GCC unroll 8
      for (int i = 0; i < kStepKeys; ++i) added += scores[i] * values[i][col];
      sums_[row][col] = sums_[row][col] * kept + added;
    }
  }

  NYBBLE_HD void store(int row) {
    const Output& output = problem_.output;
    const float factor = output.normalize(query(row), weights_[row], true);
    auto* results = reinterpret_cast<float*>(sums_[row]);
    for (int col = 0; col < problem_.dv; ++col) results[col] *= factor;
    const auto block_max = [results](int col, float top) {
      for (int i = 0; i < Output::kBlockCols; ++i)
        top = Output::top_magnitude(top, results[col - col % Output::kBlockCols + i]);
      return top;
    };
    for (int col = 0; col < problem_.dv; col += 4)
      output.store(query(row), col,
                   {results[col], results[col + 1], results[col + 2], results[col + 3]}, block_max);
  }

  const Problem& problem_;
  const Work& work_;
  const float scale_ = problem_.scoring.scale();
  Weights weights_[kJobRows];
  Row queries_[kJobRows];
  Row sums_[kJobRows];
  Row keys_[kStepKeys];
  Row values_[kStepKeys];
};

void check_lengths(const Sequences& sequences, int index) {
  const auto check = [&](const char* name, const Integers& values, int at, int low, int high) {
    if (!values) return;
    kCheck.that(values[at] >= low && values[at] <= high, name, "[", at, "] is ", values[at],
                ", but must be from ", low, " to ", high);
  };
  const auto check_starts = [&](const char* name, const Integers& starts, int room) {
    if (!starts) return room;
    check(name, starts, index, 0, room);
    check(name, starts, index + 1, starts[index], room);
    return starts[index + 1] - starts[index];
  };
  const int queries = check_starts("q_starts", sequences.q_starts, sequences.q_room);
  check("kv_lens", sequences.kv_lens, index, 0,
        check_starts("kv_starts", sequences.kv_starts, sequences.kv_room));
  check("tree_offsets", sequences.tree_offsets, index, 0, sequences.kv_room);
  kCheck.that(queries <= sequences.tree_rows, "sequence ", index, " has ", queries,
              " queries, but the tree mask has ", sequences.tree_rows);
}

void check_pages(const char* name, const Cache& cache, const Sequence& sequence, Range keys) {
  if (!cache.table || keys.count == 0) return;
  const int last = (keys.first + keys.count - 1) >> cache.page_shift;
  for (int entry = keys.first >> cache.page_shift; entry <= last; ++entry) {
    const int page = cache.page_of(sequence, entry << cache.page_shift);
    kCheck.that(cache.has_page(page), name, "[", sequence.index, ", ", entry, "] is ", page,
                ", but the cache has ", cache.pages, " pages");
  }
}

}  // namespace

void run_on_cpu(const Problem& problem) {
  std::vector<Work> works;
  for (int index = 0; index < problem.sequences.count; ++index) {
    check_lengths(problem.sequences, index);
    const Sequence sequence = problem.sequences[index];
    const int rows = problem.rows(sequence);
    if (rows == 0) continue;
    const Range keys = problem.keys_of(sequence, {0, rows});
    check_pages("page_table", problem.k, sequence, keys);
    check_pages("v_page_table", problem.v, sequence, keys);
    for (int head = 0; head < problem.kv_heads; ++head) {
      for (int row = 0; row < rows; row += kJobRows)
        works.push_back({sequence, head, {row, std::min(kJobRows, rows - row)}});
    }
  }
#pragma omp parallel for schedule(dynamic)
  for (const Work& work : works) run_fastest<Job>(problem, work);
}

}  // namespace nybble::attn
