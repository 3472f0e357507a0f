// GEMM with 8-bit activations on the CPU.
//
// A job is a few tiles by some tokens, over all of k. It widens a panel of each operand, in the
// order of the cells, and takes dot products that the compiler vectorises.
#include <algorithm>
#include <cstring>

#include "formats/cell.h"
#include "gemm/cpu.h"
#include "runtime/cpu_vectors.h"

namespace nybble::gemm {
namespace {

constexpr int kJobTiles = 6;
constexpr int kJobTokens = 32;
constexpr int kPanelChunks = 4;
constexpr int kPanelCols = kPanelChunks * kChunkCols;
constexpr int kWidth = Epilogue::kWidth;

template <Scheme kScheme>
class Job {
  static constexpr bool kIsFp8 = kScheme == Scheme::kFp8;
  static constexpr bool kHasGroups = kScheme == Scheme::kW4A8;
  using Value = std::conditional_t<kIsFp8, float, int16_t>;
  using Dot = std::conditional_t<kIsFp8, float, int>;
  using Sum = SumOf<kScheme>;

 public:
  NYBBLE_HD Job(const Problem& problem, Range tiles, int64_t first_token)
      : problem_(problem), tiles_(tiles), first_token_(first_token) {}

  NYBBLE_HD void run() {
    for (int chunk = 0; chunk < layout_.chunks; chunk += kPanelChunks) {
      const Range chunks{chunk, std::min(kPanelChunks, layout_.chunks - chunk)};
      load_x(chunks);
      for (int row = 0; row < tiles_.count * kTileRows; row += kWidth) {
        for (int i = 0; i < kWidth; ++i) load_row(i, row + i, chunks);
        int token = 0;
        for (; token + 1 < tokens_; token += 2) multiply<2>(row, token, chunks.count);
        if (token < tokens_) multiply<1>(row, token, chunks.count);
      }
    }
    for (int token = 0; token < tokens_; ++token) {
      for (int row = 0; row < tiles_.count * kTileRows; row += kWidth) {
        problem_.epilogue.finish_scaled(first_token_ + token, tiles_.first * kTileRows + row,
                                        sums_[token][row / kWidth]);
      }
    }
  }

 private:
  NYBBLE_HD void load_x(Range chunks) {
    const int first = chunks.first * kChunkCols;
    const int cols = chunks.count * kChunkCols;
    for (int token = 0; token < tokens_; ++token) {
      uint8_t bytes[kPanelCols] = {};
      std::memcpy(bytes, problem_.x.rows.address(first_token_ + token, first),
                  std::min(cols, problem_.x.k - first));
      for (int span = 0; span < cols; span += kSpanCols) {
        for (int i = 0; i < kSpanCols; ++i) {
          const uint8_t byte = bytes[span + cell_column(kScheme, i / kCellBytes, i % kCellBytes)];
          x_[token][span + i] =
              static_cast<Value>(kIsFp8 ? E4M3{byte}.value() : Int8{byte}.value());
        }
      }
    }
  }

  NYBBLE_HD void load_row(int place, int job_row, Range chunks) {
    const int tile = tiles_.first + job_row / kTileRows;
    const int row = job_row % kTileRows;
    for (int chunk = 0; chunk < chunks.count; ++chunk) {
      const uint8_t* block = problem_.weight.data + layout_.codes_at(chunks.first + chunk, tile);
      const uint8_t* params = problem_.weight.data + layout_.params_at(chunks.first + chunk, tile);
      // The next panel is too far away for the processor to foresee.
      for (int byte = 0; byte < layout_.code_bytes() / kTileRows; byte += 64)
        __builtin_prefetch(block + layout_.codes_at(kPanelChunks, 0) +
                           row * layout_.code_bytes() / kTileRows + byte);
      uint8_t codes[kChunkCols];
#pragma GCC unroll 16
      for (int i = 0; i < kChunkCols / kCellBytes; ++i) {
        const uint64_t cell =
            Cell{kScheme, stored_bits(kScheme), row, i / kPairLanes, i % kPairLanes}.read(block);
        std::memcpy(codes + i * kCellBytes, &cell, kCellBytes);
      }
      for (int span = 0; span < kChunkSpans; ++span) {
        int zero = symmetric_zero(8);
        if constexpr (kHasGroups) {
          const int group = span * layout_.block_groups / kChunkSpans;
          zero = layout_.zero(params, group, row);
          scales_[chunk * kChunkSpans + span][place] =
              load_as_float(params + Layout::scale_offset(group, row), problem_.weight.dtype, 0);
        }
        for (int col = span * kSpanCols; col < (span + 1) * kSpanCols; ++col) {
          w_[place][chunk * kChunkCols + col] = kIsFp8
                                                    ? static_cast<Value>(E4M3{codes[col]}.value())
                                                    : static_cast<Value>(codes[col] - zero);
        }
      }
    }
  }

  // The compiler may reorder a sum of integers, but not one of floats.
  template <int kTokens>
  NYBBLE_HD void find_dots(Dot (&dots)[kTokens][kWidth], int token, Range cols) const {
    using Part = std::conditional_t<kIsFp8, Floats, Value>;
    std::conditional_t<kIsFp8, Floats, Dot> sums[kTokens][kWidth] = {};
    for (int part = 0; part < cols.count / (kIsFp8 ? kLanes : 1); ++part) {
      const auto at = [&](const Value* row) -> const Part& {
        return reinterpret_cast<const Part*>(row + cols.first)[part];
      };
      for (int j = 0; j < kTokens; ++j) {
        for (int i = 0; i < kWidth; ++i) sums[j][i] += at(w_[i]) * at(x_[token + j]);
      }
    }
    for (int i = 0; i < kTokens * kWidth; ++i) {
      if constexpr (kIsFp8) {
        dots[i / kWidth][i % kWidth] = add_lanes(sums[i / kWidth][i % kWidth]);
      } else {
        dots[i / kWidth][i % kWidth] = sums[i / kWidth][i % kWidth];
      }
    }
  }

  template <int kTokens>
  NYBBLE_HD void multiply(int row, int token, int chunks) {
    const int cols = chunks * kChunkCols;
    const int step = kHasGroups && !layout_.per_channel ? kChunkCols / layout_.block_groups : cols;
    for (int first = 0; first < cols; first += step) {
      Dot dots[kTokens][kWidth] = {};
      find_dots(dots, token, {first, step / kSpanCols * kSpanCols});
      for (int j = 0; j < kTokens; ++j) {
        for (int i = 0; i < kWidth; ++i) {
          const auto dot = static_cast<Sum>(dots[j][i]);
          if constexpr (kHasGroups) {
            sums_[token + j][row / kWidth][i] += dot * scales_[first / kSpanCols][i];
          } else {
            sums_[token + j][row / kWidth][i] += dot;
          }
        }
      }
    }
  }

  const Problem& problem_;
  const Layout& layout_ = problem_.weight.layout;
  Range tiles_;
  int64_t first_token_;
  int tokens_ = static_cast<int>(std::min<int64_t>(kJobTokens, problem_.m - first_token_));
  alignas(32) Value x_[kJobTokens][kPanelCols];
  alignas(32) Value w_[kWidth][kPanelCols];
  float scales_[kPanelCols / kSpanCols][kWidth];
  Sum sums_[kJobTokens][kJobTiles * kTileRows / kWidth][kWidth] = {};
};

}  // namespace

void run_bytes_on_cpu(const Problem& problem) {
  dispatch_byte_scheme(problem.weight.layout.scheme, [&]<Scheme kScheme>() {
    for_each_job(problem, kJobTiles, kJobTokens, [&](Range tiles, int64_t first_token) {
      run_fastest<Job<kScheme>>(problem, tiles, first_token);
    });
  });
}

}  // namespace nybble::gemm
