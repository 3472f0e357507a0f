// `linear` on the CPU, for every kind of weight.
//
// A job is a run of tiles by some tokens, over all of k. For each panel (cpu_panels.h) it converts
// its tokens, then a few rows of the weight at a time, and takes their dot products. The order of
// the additions depends on k alone.
#include "gemm/cpu.h"

#include <omp.h>

#include "gemm/cpu_panels.h"
#include "runtime/dispatch.h"

namespace nybble::gemm {
namespace {

constexpr int kJobTiles = 12;
constexpr int kJobTokens = 48;
constexpr int kStepTokens = 3;  // With a panel's rows, their sums fill the registers.

// A panel's sums of int8 products are exact in fp32.
static_assert(kPanelCols * 128 * 128 <= 1 << 24);

template <class Set>
class Job {
  using Floats = Set::Floats;
  using Row = Panel<Set>::Row;
  static constexpr int kRows = Panel<Set>::kRows;
  static constexpr int kWidth = Epilogue::kWidth;

 public:
  NYBBLE_HD Job(const Problem& problem, Range tiles, int64_t first_token, int tokens)
      : problem_(problem),
        tiles_(tiles),
        rows_{tiles.first * kTileRows, tiles.count * kTileRows},
        first_token_(first_token),
        tokens_(tokens) {}

  NYBBLE_HD void run() {
    std::memset(sums_, 0, tokens_ * sizeof(sums_[0]));
    for (int chunk = 0; chunk < problem_.weight.layout.chunks; chunk += kPanelChunks) {
      Panel<Set> panel(problem_, tiles_, chunk);
      for (int token = 0; token < tokens_; ++token) panel.load_x(x_[token], first_token_ + token);
      for (int row = 0; row < rows_.count; row += kRows) {
        panel.move_to(rows_.first + row);
        multiply(panel, row);
      }
    }
    for (int token = 0; token < tokens_; ++token) {
      for (int row = 0; row < rows_.count; row += kWidth) finish(token, row);
    }
  }

 private:
  NYBBLE_HD void multiply(const Panel<Set>& panel, int row) {
    // A few tokens take the weights straight from the registers that they are decoded in. With
    // several, those have room for half of the rows.
    if (tokens_ <= kStepTokens && panel.can_decode()) {
      return dispatch_below<kStepTokens>(tokens_ - 1, [&](auto last) {
        constexpr int kTokens = decltype(last)::value + 1;
        panel.template decode<kTokens == 1 ? kRows : kRows / 2>(
            [&](const auto& weights) { add_dots<kTokens>(0, row, weights); });
      });
    }
    panel.load_weights(weights_);
    const auto weights = [&](const auto& visit) {
      for (int index = 0; index < panel.vectors(); ++index) {
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) visit(i, index, weights_[i].vectors[index]);
      }
    };
    for (int token = 0; token < tokens_; token += kStepTokens) {
      dispatch_below<kStepTokens>(std::min(kStepTokens, tokens_ - token) - 1, [&](auto last) {
        Set::call([&] { add_dots<decltype(last)::value + 1>(token, row, weights); });
      });
    }
  }

  // `for_each_vector` is as in `Panel::decode`.
  template <int kTokens, class ForEach>
  NYBBLE_HD void add_dots(int token, int row, const ForEach& for_each_vector) {
    Floats dots[kTokens][kRows] = {};
    for_each_vector([&, x = x_ + token](int i, int index, const Floats& weights) {
#pragma GCC unroll 4
      for (int j = 0; j < kTokens; ++j) dots[j][i] += weights * x[j].vectors[index];
    });
#pragma GCC unroll 4
    for (int j = 0; j < kTokens; ++j) {
      add_up(dots[j]);
      accumulate(&sums_[token + j][row], dots[j][0]);
    }
  }

  // Leaves the sum of vector i in lane i of the first. Each step halves the number of vectors.
  template <int kStep = 1>
  NYBBLE_HD static void add_up(Floats (&dots)[kRows]) {
#pragma GCC unroll 4
    for (int i = 0; i < kRows; i += 2 * kStep)
      cpu::add_lanes<kStep>(dots[i], dots[(i + kStep) % kRows]);
    if constexpr (2 * kStep < Set::kLanes) add_up<2 * kStep>(dots);
  }

  // The first lanes of `dots` are the sums of a panel.
  NYBBLE_HD void accumulate(float* sums, const Floats& dots) const {
    using Sums = cpu::Vector<float, kRows>;
    using Ints = cpu::Vector<int, kRows>;
    Sums added;
    std::memcpy(&added, &dots, sizeof(added));
    Sums& all = *reinterpret_cast<Sums*>(sums);
    all = is_exact_ ? reinterpret_cast<Sums>(reinterpret_cast<Ints>(all) +
                                             __builtin_convertvector(added, Ints))
                    : all + added;
  }

  NYBBLE_HD void finish(int token, int row) const {
    const Epilogue& epilogue = problem_.epilogue;
    const int64_t at = first_token_ + token;
    const int col = rows_.first + row;
    const auto& sums = reinterpret_cast<const float (&)[kWidth]>(sums_[token][row]);
    if (is_exact_) {
      int integers[kWidth];
      std::memcpy(integers, sums, sizeof(sums));
      epilogue.finish_scaled(at, col, integers);
    } else if (problem_.weight.layout.takes_bytes()) {
      epilogue.finish_scaled(at, col, sums);
    } else {
      dispatch_float(problem_.weight.dtype, [&]<class T>() { epilogue.finish<T>(at, col, sums); });
    }
  }

  const Problem& problem_;
  const bool is_exact_ = sums_integers(problem_.weight.layout.scheme);
  Range tiles_;
  Range rows_;
  int64_t first_token_;
  int tokens_;
  Row weights_[kRows];
  Row x_[kJobTokens];
  alignas(Floats) float sums_[kJobTokens][kJobTiles * kTileRows];  // Or the bits of integers.
};

}  // namespace

void run_on_cpu(const Problem& problem) {
  const int threads = omp_get_max_threads();
  const int all_tiles = problem.weight.layout.tiles;
  const int runs = std::min(round_up(ceil_div(all_tiles, kJobTiles), threads), all_tiles);
  const EvenSplit tiles = EvenSplit::of(all_tiles, runs);
  const int64_t groups = ceil_div(problem.m, kJobTokens);
  const int64_t step = round_up(ceil_div(problem.m, groups), kStepTokens);
  // Adjacent jobs share their weights, which therefore stay in the cache.
  cpu::for_each_job(runs * groups, ceil_div(runs * groups, threads), [&]<class Set>(int64_t job) {
    const int64_t first = job % groups * step;
    Job<Set>(problem, tiles[static_cast<int>(job / groups)], first,
             static_cast<int>(std::min(step, problem.m - first)))
        .run();
  });
}

}  // namespace nybble::gemm
