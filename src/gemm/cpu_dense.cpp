// GEMM on an unquantized weight on the CPU. A job is one tile by a few tokens, over all of k. It
// converts a run of columns at a time to fp32.
#include <algorithm>

#include "gemm/cpu.h"
#include "runtime/cpu_vectors.h"

namespace nybble::gemm {
namespace {

constexpr int kJobTokens = 32;
constexpr int kRunCols = 256;

template <class T>
class DenseJob {
  static constexpr int kWidth = Epilogue::kWidth;
  using Run = Floats[kRunCols / kLanes];

 public:
  NYBBLE_HD DenseJob(const Problem& problem, int first_row, int64_t first_token)
      : problem_(problem),
        first_row_(first_row),
        first_token_(first_token),
        tokens_(static_cast<int>(std::min<int64_t>(kJobTokens, problem.m - first_token))) {}

  NYBBLE_HD void run() {
    const WeightOperand& weight = problem_.weight;
    std::fill_n(sums_[0], tokens_ * kTileRows, Floats{});
    for (int col = 0; col < weight.k; col += kRunCols) {
      const int cols = std::min(kRunCols, weight.k - col);
      for (int row = 0; row < kTileRows; ++row) {
        const T* source = weight.row<T>(std::min(first_row_ + row, weight.n - 1));
        weight.col_stride == 1
            ? convert(weights_[row], source + col, cols, 1)
            : convert(weights_[row], source + col * weight.col_stride, cols, weight.col_stride);
      }
      for (int token = 0; token < tokens_; ++token) {
        Run x;
        convert(x, problem_.x.rows.at<T>(first_token_ + token, col), cols, 1);
        for (int row = 0; row < kTileRows; row += kLanes)
          multiply(&sums_[token][row], &weights_[row], x, ceil_div(cols, kLanes));
      }
    }
    store();
  }

 private:
  NYBBLE_HD static void convert(Run& run, const T* source, int cols, int64_t stride) {
    run[(cols - 1) / kLanes] = Floats{};
    auto* values = reinterpret_cast<float*>(run);
    for (int col = 0; col < cols; ++col) values[col] = source[col * stride].value();
  }

  NYBBLE_HD static void multiply(Floats* sums, const Run* weights, const Run& x, int vectors) {
    Floats rows[kLanes] = {};
    for (int i = 0; i < vectors; ++i) {
#pragma GCC unroll 8
      for (int row = 0; row < kLanes; ++row) rows[row] += weights[row][i] * x[i];
    }
    for (int row = 0; row < kLanes; ++row) sums[row] += rows[row];
  }

  NYBBLE_HD void store() const {
    for (int token = 0; token < tokens_; ++token) {
      for (int row = 0; row < kTileRows; row += kWidth) {
        float totals[kWidth];
        for (int i = 0; i < kWidth; ++i) totals[i] = add_lanes(sums_[token][row + i]);
        problem_.epilogue.finish<T>(first_token_ + token, first_row_ + row, totals);
      }
    }
  }

  const Problem& problem_;
  int first_row_;
  int64_t first_token_;
  int tokens_;
  Run weights_[kTileRows];
  Floats sums_[kJobTokens][kTileRows];
};

}  // namespace

void run_dense_on_cpu(const Problem& problem) {
  const int64_t ranges = ceil_div(problem.m, kJobTokens);
  dispatch_float(problem.weight.dtype, [&]<class T>() {
#pragma omp parallel for schedule(static)
    for (int64_t job = 0; job < problem.weight.layout.tiles * ranges; ++job) {
      run_fastest<DenseJob<T>>(problem, static_cast<int>(job / ranges * kTileRows),
                               job % ranges * kJobTokens);
    }
  });
}

}  // namespace nybble::gemm
