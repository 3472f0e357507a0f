// Weight-only GEMM on the CPU, straight from the packed layout.
//
// A job is a run of tiles by a few tokens, over all of k. For each chunk it converts x to fp32 in
// the order of the cells, so that eight codes and eight activations are one vector each.
#include "gemm/cpu.h"

#include <algorithm>
#include <cstring>

#include "numbers/number.h"
#include "runtime/cpu_vectors.h"
#include "runtime/dispatch.h"

namespace nybble::gemm {
namespace {

constexpr int kJobTiles = 6;
constexpr int kJobTokens = 4;

static_assert(kCellBytes == kLanes);
using Ints = int32_t __attribute__((vector_size(kCellBytes * sizeof(int32_t))));

template <class T, int kBits, int kTokens>
class Job {
 public:
  NYBBLE_HD Job(const Problem& problem, Range tiles, int64_t first_token)
      : problem_(problem), tiles_(tiles), first_token_(first_token) {}

  NYBBLE_HD void run() {
    for (int chunk = 0; chunk < problem_.weight.layout.chunks; ++chunk) {
      load_x(chunk);
      for (int tile = 0; tile < tiles_.count; ++tile) {
        const uint8_t* codes =
            problem_.weight.data + problem_.weight.layout.codes_at(chunk, tiles_.first + tile);
        const uint8_t* params =
            problem_.weight.data + problem_.weight.layout.params_at(chunk, tiles_.first + tile);
        for (int row = 0; row < kTileRows; row += 2) {
          // The next chunk is too far away for the processor to foresee.
          for (int byte = 0; byte < block_code_bytes(kBits) / kTilePairs; byte += 64) {
            __builtin_prefetch(codes + problem_.weight.layout.codes_at(1, 0) +
                               row / 2 * block_code_bytes(kBits) / kTilePairs + byte);
          }
          multiply_pair(&sums_[tile * kTileRows + row], row, codes, params);
        }
      }
    }
    store();
  }

 private:
  NYBBLE_HD void load_x(int chunk) {
    const int first = chunk * kChunkCols;
    const Activations& x = problem_.x;
    const bool in_order = x.columns == nullptr && first + kChunkCols <= x.k;
    for (int token = 0; token < kTokens; ++token) {
      const int64_t row = first_token_ + token;
      float values[kChunkCols];
      if (in_order) {
        for (int col = 0; col < kChunkCols; ++col)
          values[col] = T{*x.rows.at(row, first + col)}.value();
      } else {
        for (int col = 0; col < kChunkCols; ++col)
          values[col] = T{x.at(row, x.source(first + col))}.value();
      }
      for (int span = 0; span < kChunkSpans; ++span) {
#pragma GCC unroll 32
        for (int i = 0; i < kSpanCols; ++i) {
          x_[span][i / kCellBytes][token][i % kCellBytes] =
              values[span * kSpanCols +
                     cell_column(Scheme::kWeightOnly, i / kCellBytes, i % kCellBytes)];
        }
      }
    }
  }

  NYBBLE_HD void multiply_pair(Floats (*sums)[kTokens], int row, const uint8_t* codes,
                               const uint8_t* params) const {
    const Layout& layout = problem_.weight.layout;
    Floats pair[2][kTokens];
    for (int odd = 0; odd < 2; ++odd) std::copy_n(sums[odd], kTokens, pair[odd]);
    Floats scale[2] = {};
    Floats offset[2] = {};
#pragma GCC unroll 4
    for (int span = 0; span < kChunkSpans; ++span) {
      if (span * layout.block_groups % kChunkSpans == 0) {
        const int group = span * layout.block_groups / kChunkSpans;
        for (int odd = 0; odd < 2; ++odd) {
          const float value =
              reinterpret_cast<const T*>(params + Layout::scale_offset(group, row))[odd].value();
          scale[odd][0] = value;
          offset[odd][0] = -value * static_cast<float>(layout.zero(params, group, row + odd));
          for (Floats* vector : {scale + odd, offset + odd}) {
            *vector = __builtin_shufflevector(*vector, *vector, 0, 0, 0, 0, 0, 0, 0, 0);
          }
        }
      }
#pragma GCC unroll 4
      for (int t = 0; t < kPairLanes; ++t) {
#pragma GCC unroll 2
        for (int odd = 0; odd < 2; ++odd) {
          const uint8_t* cell =
              codes + cell_offset(kBits, row, 0, 0) + cell_offset(kBits, odd, span, t);
          Ints fields = {cell[0], cell[1], cell[2], cell[3], cell[4], cell[5], cell[6], cell[7]};
          if (kBits == 4) fields = odd == 1 ? fields >> 4 : fields & 0xf;
          // Exact: both products and their difference fit fp32's 24 bits.
          const Floats weights = __builtin_convertvector(fields, Floats) * scale[odd] + offset[odd];
#pragma GCC unroll 4
          for (int token = 0; token < kTokens; ++token)
            pair[odd][token] += weights * x_[span][t][token];
        }
      }
    }
    for (int odd = 0; odd < 2; ++odd) std::copy_n(pair[odd], kTokens, sums[odd]);
  }

  NYBBLE_HD void store() const {
    const Epilogue& epilogue = problem_.epilogue;
    for (int token = 0; token < kTokens; ++token) {
      for (int row = 0; row < tiles_.count * kTileRows; row += Epilogue::kWidth) {
        float totals[Epilogue::kWidth];
        for (int i = 0; i < Epilogue::kWidth; ++i) totals[i] = add_lanes(sums_[row + i][token]);
        epilogue.finish<T>(first_token_ + token, tiles_.first * kTileRows + row, totals);
      }
    }
  }

  const Problem& problem_;
  Range tiles_;
  int64_t first_token_;
  Floats x_[kChunkSpans][kPairLanes][kTokens] = {};
  Floats sums_[kJobTiles * kTileRows][kTokens] = {};
};

template <class T>
void run_job(const Problem& problem, Range tiles, int64_t first_token) {
  const int count = static_cast<int>(std::min<int64_t>(kJobTokens, problem.m - first_token));
  dispatch<4, 8>(problem.weight.layout.bits, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    if (has_wide_vectors()) {
      dispatch<1, 2, 3, kJobTokens>(count, [&](auto tokens) {
        call_wide(
            [&] { Job<T, kBits, decltype(tokens)::value>(problem, tiles, first_token).run(); });
      });
    } else {
      for (int i = 0; i < count; ++i) Job<T, kBits, 1>(problem, tiles, first_token + i).run();
    }
  });
}

}  // namespace

void run_on_cpu(const Problem& problem) {
  const auto run = problem.weight.dtype == DType::kFloat16 ? run_job<Float16> : run_job<BFloat16>;
  for_each_job(problem, kJobTiles, kJobTokens,
               [&](Range tiles, int64_t first_token) { run(problem, tiles, first_token); });
}

}  // namespace nybble::gemm
