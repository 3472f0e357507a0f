// Attention on the CPU. A job is some rows of one KV head, which lie side by side in a vector or
// two. A row has one lane, or if there are few, several that take its columns in turn. The job
// converts a step of keys at a time to fp32, and then their values.
#include "attention/cpu.h"

#include <algorithm>
#include <vector>

#include "numbers/cpu_floats.h"
#include "runtime/check.h"

namespace nybble::attn {
namespace {

constexpr Checker kCheck("attention");
constexpr int kWorkRows = 32;
constexpr int kStepKeys = 32;

struct Work {
  Sequence sequence;
  int kv_head = 0;
  Range rows;
};

// One copy serves all kinds of jobs.
__attribute__((noinline)) void store_row(const Problem& problem, Query query, Weights weights,
                                         float* sums) {
  const float factor = problem.output.normalize(query, weights, true);
  for (int col = 0; col < problem.dv; ++col) sums[col] *= factor;
  const auto block_max = [sums](int col, float top) {
    for (int i = 0; i < Output::kBlockCols; ++i)
      top = Output::top_magnitude(top, sums[col - col % Output::kBlockCols + i]);
    return top;
  };
  for (int col = 0; col < problem.dv; col += 4)
    problem.output.store(query, col, {sums[col], sums[col + 1], sums[col + 2], sums[col + 3]},
                         block_max);
}

template <class Set, int kVectors, int kRowLanes>
class Job {
  using Floats = Set::Floats;
  static constexpr int kLanes = kVectors * Set::kLanes;
  // Slices whose sums the registers hold.
  static constexpr int kAtOnce = Set::kLanes == 16 ? 8 : 8 / kVectors;

  // For each row: adjacent columns, or one value as many times.
  struct Slice {
    Floats vectors[kVectors];

    NYBBLE_HD float& operator[](int lane) { return reinterpret_cast<float*>(vectors)[lane]; }
  };

 public:
  static constexpr int kRows = kLanes / kRowLanes;

  NYBBLE_HD Job(const Problem& problem, const Work& work) : problem_(problem), work_(work) {}

  NYBBLE_HD void run() {
    std::fill_n(queries_, problem_.d / kRowLanes, Slice{});
    std::fill_n(sums_, round_up(problem_.dv / kRowLanes, kAtOnce), Slice{});
    for_each_lane([&](int lane) { tops_[lane] = -INFINITY; });
    for (int row = 0; row < work_.rows.count; ++row) {
      cpu::to_floats<Set>(cached_, problem_.q_row(query(row)), problem_.q_dtype, problem_.d);
      for (int col = 0; col < problem_.d; ++col) at(queries_, row, col) = cached_[col];
    }
    const Range keys = problem_.keys_of(work_.sequence, work_.rows);
    for (int done = 0; done < keys.count; done += kStepKeys) {
      const Range step{keys.first + done, std::min(kStepKeys, keys.count - done)};
      load(problem_.k, step, keys, problem_.d);
      Set::call([&] { find_scores(step.count); });
      if (step.first < certain_.first || step.last() > certain_.last()) mask(step);
      weigh(step.count);
      if (!problem_.v_is_k) load(problem_.v, step, keys, problem_.dv);
      Set::call([&] { add_values(step.count); });
    }
    for (int row = 0; row < work_.rows.count; ++row) store(row);
  }

 private:
  NYBBLE_HD Query query(int row) const {
    return problem_.query(work_.sequence, work_.kv_head, work_.rows.first + row);
  }

  NYBBLE_HD static float& at(Slice* slices, int row, int col) {
    return slices[col / kRowLanes][row * kRowLanes + col % kRowLanes];
  }

  // Without the pragma, such a loop would be unrolled and not vectorised.
  template <class Function>
  NYBBLE_HD static void for_each_lane(const Function& function) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) function(lane);
  }

  // The last key is repeated, and each row padded with zeros, up to what `multiply` reads.
  NYBBLE_HD void load(const Cache& cache, Range step, Range all, int size) {
    const auto row_of = [&](int key) {
      return cache.row(work_.sequence, cache.page_of(work_.sequence, key), key, work_.kv_head);
    };
    for (int i = 0; i < round_up(step.count, kAtOnce); ++i) {
      const int key = std::min(step.first + i, step.last());
      if (key + kStepKeys <= all.last()) cpu::prefetch(row_of(key + kStepKeys), cache.row_bytes);
      float* row = cached_ + i * stride_;
      cpu::to_floats<Set>(row, row_of(key), problem_.kv_dtype, size);
      std::fill(row + size, row + round_up(size, kAtOnce * kRowLanes), 0.0F);
    }
  }

  // Sum i adds up, over j, `slices[j]` times the floats at `factors + i * across + j * along`.
  // Each of its vectors goes to `take(i, index, vector)`.
  template <class Take>
  NYBBLE_HD static void multiply(const Slice* slices, int count, const float* factors, int across,
                                 int along, const Take& take) {
    Slice sums[kAtOnce] = {};
    for (int j = 0; j < count; ++j, factors += along) {
#pragma GCC unroll 16
      for (int i = 0; i < kAtOnce * kVectors; ++i) {
        const float* factor = factors + i / kVectors * across;
        const Floats& vector = slices[j].vectors[i % kVectors];
        Floats& sum = sums[i / kVectors].vectors[i % kVectors];
        if constexpr (kRowLanes == 1) {
          sum += *factor * vector;
        } else {
          Floats four;
          Set::repeat(four, factor);
          sum += four * vector;
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kAtOnce * kVectors; ++i)
      take(i / kVectors, i % kVectors, sums[i / kVectors].vectors[i % kVectors]);
  }

  NYBBLE_HD void find_scores(int keys) {
    for (int key = 0; key < keys; key += kAtOnce) {
      multiply(queries_, problem_.d / kRowLanes, cached_ + key * stride_, stride_, kRowLanes,
               [&](int i, int vector, Floats& sum) {
                 if constexpr (kRowLanes > 1) {
                   cpu::add_lanes<1>(sum, sum);
                   cpu::add_lanes<2>(sum, sum);
                 }
                 scores_[key + i].vectors[vector] = sum * scale_;
               });
    }
    if (const Scoring scoring = problem_.scoring; scoring.cap > 0) {
      for (int key = 0; key < keys; ++key)
        for_each_lane([&](int lane) { scores_[key][lane] = scoring.capped(scores_[key][lane]); });
    }
  }

  NYBBLE_HD void mask(Range step) {
    for (int row = 0; row < work_.rows.count; ++row) {
      const VisibleKeys visible =
          problem_.sequences.visible(work_.sequence, (work_.rows.first + row) / problem_.group);
      for (int key = 0; key < step.count; ++key) {
        if (!visible.has(step.first + key))
          std::fill_n(&at(scores_ + key, row, 0), kRowLanes, -INFINITY);
      }
    }
  }

  // Turns the scores into weights.
  NYBBLE_HD void weigh(int keys) {
    kept_ = tops_;
    for (int key = 0; key < keys; ++key)
      for_each_lane([&](int lane) { tops_[lane] = larger(tops_[lane], scores_[key][lane]); });
    Slice added{};
    for (int key = 0; key < keys; ++key) {
      for_each_lane([&](int lane) {
        added[lane] += scores_[key][lane] = Weights::shift(scores_[key][lane], tops_[lane]);
      });
    }
    for_each_lane([&](int lane) {
      kept_[lane] = Weights::shift(kept_[lane], tops_[lane]);
      totals_[lane] = totals_[lane] * kept_[lane] + added[lane];
    });
  }

  NYBBLE_HD void add_values(int keys) {
    for (int slice = 0; slice < problem_.dv / kRowLanes; slice += kAtOnce) {
      multiply(scores_, keys, cached_ + slice * kRowLanes, kRowLanes, stride_,
               [&](int i, int vector, const Floats& added) {
                 Floats& sum = sums_[slice + i].vectors[vector];
                 sum = sum * kept_.vectors[vector] + added;
               });
    }
  }

  NYBBLE_HD void store(int row) {
    for (int col = 0; col < problem_.dv; ++col) cached_[col] = at(sums_, row, col);
    store_row(problem_, query(row), {at(&tops_, row, 0), at(&totals_, row, 0)}, cached_);
  }

  const Problem& problem_;
  const Work& work_;
  const Range certain_ = problem_.certain_keys_of(work_.sequence, work_.rows);
  const float scale_ = problem_.scoring.scale();
  const int stride_ = round_up(std::max(problem_.d, problem_.dv), 32) + 16;  // In `cached_`.
  Slice tops_;
  Slice totals_{};
  Slice kept_;  // What this step multiplies the earlier sums by.
  Slice scores_[kStepKeys];
  Slice queries_[kMlaKeySize / kRowLanes];
  Slice sums_[kMlaValueSize / kRowLanes];
  alignas(Floats) float cached_[kStepKeys * (kMlaKeySize + 16)];
};

// Gives the rows to the first kind of job that has room for them, or else to several of the last.
template <class Job, class... Larger>
NYBBLE_HD void run_jobs(const Problem& problem, const Work& work) {
  if constexpr (sizeof...(Larger) > 0) {
    if (work.rows.count > Job::kRows) return run_jobs<Larger...>(problem, work);
  }
  for (int done = 0; done < work.rows.count; done += Job::kRows) {
    const Range rows{work.rows.first + done, std::min(Job::kRows, work.rows.count - done)};
    Job(problem, {work.sequence, work.kv_head, rows}).run();
  }
}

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
      for (int row = 0; row < rows; row += kWorkRows)
        works.push_back({sequence, head, {row, std::min(kWorkRows, rows - row)}});
    }
  }
  cpu::for_each_job(std::ssize(works), 1, [&]<class Set>(int64_t index) {
    run_jobs<Job<Set, 1, 4>, Job<Set, 2, 4>, Job<Set, 1, 1>, Job<Set, 2, 1>>(problem, works[index]);
  });
}

}  // namespace nybble::attn
