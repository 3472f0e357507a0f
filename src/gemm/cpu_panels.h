// Converts the operands of `linear` to fp32 on the CPU, a panel of columns at a time. That is
// exact. A panel's columns come in the order of the weight's cells, and are followed by zeros.
#pragma once

#include <algorithm>

#include "formats/cell.h"
#include "gemm/problem.h"
#include "numbers/cpu_floats.h"

namespace nybble::gemm {

inline constexpr int kPanelChunks = 4;
inline constexpr int kPanelCols = kPanelChunks * kChunkCols;

template <class Set>
class Panel {
  using Floats = Set::Floats;
  using Ints = Set::Ints;
  static constexpr int kLanes = Set::kLanes;

 public:
  /// Of the weight, that are converted together.
  static constexpr int kRows = std::max(kLanes / 2, 4);

  struct Row {
    Floats vectors[kPanelCols / kLanes + 1];  // The last keeps rows apart in the cache.

    NYBBLE_HD float* values() { return reinterpret_cast<float*>(vectors); }
  };

  /// For a job that goes through `tiles`, and then on to the next panel.
  NYBBLE_HD Panel(const Problem& problem, Range tiles, int first_chunk)
      : x_(problem.x),
        weight_(problem.weight),
        tiles_(tiles),
        chunks_{first_chunk, std::min(kPanelChunks, layout_.chunks - first_chunk)} {}

  NYBBLE_HD int vectors() const { return cols_ / kLanes; }

  NYBBLE_HD void load_x(Row& target, int64_t token) const {
    Row in_order;
    load_padded(has_params() ? in_order : target, x_.k, [&](float* values, int count) {
      uint16_t gathered[kPanelCols];
      const void* source = gathered;
      if (x_.columns == nullptr) {
        source = x_.rows.address(token, first_col_);
      } else {
        for (int i = 0; i < count; ++i) gathered[i] = x_.at(token, x_.columns[first_col_ + i]);
      }
      cpu::to_floats<Set>(values, source, x_.rows.dtype, count);
    });
    if (!has_params()) return;
    layout_.takes_bytes() ? reorder<Scheme::kW4A8>(target.values(), in_order.values())
                          : reorder<Scheme::kWeightOnly>(target.values(), in_order.values());
  }

  /// Moves on to the next kRows rows, which start at `first`.
  NYBBLE_HD void move_to(int first) {
    first_row_ = first;
    if (first % kTileRows != 0) return;
    // Two tiles on: in this panel, in the next, or in the next job's first.
    const int step = std::min(2, tiles_.count);
    if (tile() + step <= tiles_.last()) {
      ahead_ = {0, step};
    } else if (chunks_.last() + 1 < layout_.chunks) {
      ahead_ = {kPanelChunks, step - tiles_.count};
    } else {
      ahead_ = {-chunks_.first, step};
    }
    if (!has_params()) return;
    Set::call([&] {
      for (int chunk = 0; chunk < chunks_.count; ++chunk) load_params(chunk);
    });
  }

  NYBBLE_HD bool can_decode() const {
    return !layout_.is_dense() && layout_.scheme != Scheme::kSparse;
  }

  /// Calls `use(for_each_vector)` in a function of its own. `for_each_vector(visit)` calls
  /// `visit(row, index, vector)` for each of the rows, from its start, kTogether at a time.
  template <int kTogether, class Use>
  NYBBLE_HD void decode(const Use& use) const {
    const auto with = [&]<Scheme kScheme, int kBits>() {
      Set::call([&] {
        use([&](const auto& visit) {
#pragma GCC unroll 2
          for (int row = 0; row < kRows; row += kTogether)
            for_each_vector<kScheme, kBits, kTogether>(row, visit);
        });
      });
    };
    if (layout_.scheme == Scheme::kFp8) return with.template operator()<Scheme::kFp8, 8>();
    if (layout_.scheme == Scheme::kW8A8) return with.template operator()<Scheme::kW8A8, 8>();
    if (layout_.bits == 8) return with.template operator()<Scheme::kWeightOnly, 8>();
    with.template operator()<Scheme::kWeightOnly, 4>();  // x's order is all that w4a8 changes.
  }

  /// Rows past the weight's end hold anything.
  NYBBLE_HD void load_weights(Row (&target)[kRows]) const {
    if (layout_.is_dense())
      return dispatch_float(weight_.dtype, [&]<class T>() { load_dense<T>(target); });
    if (!can_decode()) return load_sparse(target);
    decode<kRows>([&](const auto& for_each_vector) {
      for_each_vector([rows = +target](int row, int index, const Floats& vector) {
        rows[row].vectors[index] = vector;
      });
    });
  }

 private:
  // A weight is `code * scale + offset`. Both products and their difference fit fp32's 24 bits.
  struct alignas(Floats) Params {
    float scales[kTileRows];
    float offsets[kTileRows];
  };

  struct Distance {
    int chunks;
    int tiles;
  };

  NYBBLE_HD bool has_params() const { return layout_.param_bytes() > 0; }
  NYBBLE_HD int tile() const { return first_row_ / kTileRows; }

  NYBBLE_HD const uint8_t* codes(int chunk, Distance on = {}) const {
    return weight_.data + layout_.codes_at(chunks_.first + chunk + on.chunks, tile() + on.tiles);
  }

  NYBBLE_HD const uint8_t* params(int chunk, Distance on = {}) const {
    return weight_.data + layout_.params_at(chunks_.first + chunk + on.chunks, tile() + on.tiles);
  }

  template <class Load>
  NYBBLE_HD void load_padded(Row& target, int k, const Load& load) const {
    const int count = std::clamp(k - first_col_, 0, cols_);
    load(target.values(), count);
    std::fill(target.values() + count, target.values() + cols_, 0.0F);
  }

  template <Scheme kScheme>
  NYBBLE_HD void reorder(float* __restrict target, const float* source) const {
    for (int span = 0; span < cols_; span += kSpanCols) {
#pragma GCC unroll 32
      for (int i = 0; i < kSpanCols; ++i)
        target[span + i] = source[span + cell_column(kScheme, i / kCellBytes, i % kCellBytes)];
    }
  }

  template <class T>
  NYBBLE_HD void load_dense(Row (&target)[kRows]) const {
    const int64_t stride = weight_.col_stride;
    const auto start_of = [&](int row) {
      return weight_.row<T>(std::min(first_row_ + row, weight_.n - 1)) + first_col_ * stride;
    };
    for (int row = 0; row < kRows; ++row) {
      load_padded(target[row], weight_.k, [&, source = start_of(row)](float* values, int count) {
        if (stride == 1) {
          cpu::prefetch(start_of(kRows + row), count * static_cast<int>(sizeof(T)));
          return cpu::to_floats<Set>(values, source, count);
        }
        for (int i = 0; i < count; ++i) values[i] = source[i * stride].value();
      });
    }
  }

  NYBBLE_HD void load_sparse(Row (&target)[kRows]) const {
    constexpr int kCells = kChunkCols / kCellBytes;
    uint64_t cells[kRows][kPanelChunks * kCells];
    for (int chunk = 0; chunk < chunks_.count; ++chunk) {
      cpu::prefetch(codes(chunk, ahead_), layout_.code_bytes());
      for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 16
        for (int i = 0; i < kCells; ++i) {
          const Cell cell{Scheme::kSparse, stored_bits(Scheme::kSparse),
                          first_row_ % kTileRows + row, i / kPairLanes, i % kPairLanes};
          cells[row][chunk * kCells + i] =
              cell.read(codes(chunk)) ^ symmetric_zero(8) * Cell::kOnes;
        }
      }
    }
    for (int row = 0; row < kRows; ++row)
      cpu::to_floats<Set>(target[row].values(), reinterpret_cast<const Int8*>(cells[row]), cols_);
  }

  NYBBLE_HD void load_params(int chunk) {
    const uint8_t* given = params(chunk);
    cpu::prefetch(params(chunk, ahead_), layout_.param_bytes() + 63);
    Ints shifts;  // As in `field_of`.
    for (int i = 0; i < kLanes; ++i) shifts[i] = i % 2 * (8 - layout_.bits);
    for (int group = 0; group < layout_.block_groups; ++group) {
      Params& own = params_[chunk][group];
      dispatch_half(weight_.dtype, [&]<class T>() {
        cpu::to_floats<Set>(own.scales,
                            reinterpret_cast<const T*>(given + Layout::scale_offset(group, 0)),
                            kTileRows);
      });
      for (int row = 0; row < kTileRows; row += kLanes) {
        Ints zeros = Ints{} + symmetric_zero(layout_.bits);
        if (layout_.has_zeros) {
          Set::widen(zeros, given + Layout::zero_offset(layout_.block_groups, group, row), 8);
          zeros = zeros >> shifts & ((1 << layout_.bits) - 1);
        }
        *reinterpret_cast<Floats*>(own.offsets + row) =
            -*reinterpret_cast<Floats*>(own.scales + row) * __builtin_convertvector(zeros, Floats);
      }
    }
  }

  template <Scheme kScheme, int kBits, int kCount, class Visit>
  NYBBLE_HD void for_each_vector(int from, const Visit& visit) const {
    constexpr int kSpanVectors = kSpanCols / kLanes;
    constexpr int kShare = kCount * kSpanCols * kBits / 8;  // Of a block, that a span takes.
    // It is a sum of one term for each argument.
    const auto offset = [](int row, unsigned span, int t) {
      return Cell{kScheme, kBits, row, static_cast<int>(span), t}.offset();
    };
    const int first = first_row_ % kTileRows + from;
    for (int chunk = 0; chunk < chunks_.count; ++chunk) {
      const uint8_t* rows = codes(chunk) + offset(first, 0, 0);
      const uint8_t* ahead = codes(chunk, ahead_) + first / kCount * kChunkSpans * kShare;
#pragma GCC unroll 1
      for (unsigned span = 0; span < kChunkSpans; ++span) {
        cpu::prefetch(ahead + span * kShare, kShare);
        const uint8_t* cells = rows + offset(0, span, 0);
        const Params& own = params_[chunk][span * layout_.block_groups / kChunkSpans];
#pragma GCC unroll 32
        for (int i = 0; i < kCount * kSpanVectors; ++i) {
          const int row = i % kCount;  // Rows share their loads, so few registers hold those.
          const int vector = i / kCount;
          const int place = vector * kLanes;
          Ints fields;
          Set::widen(fields, cells + offset(row, 0, place / kCellBytes) + place % kCellBytes,
                     offset(0, 0, 1));
          Floats values;
          if constexpr (is_in_cores(kScheme)) {
            cpu::values_of<Set, std::conditional_t<kScheme == Scheme::kFp8, E4M3, Int8>>(values,
                                                                                         fields);
          } else {
            if (kBits == 4) fields = row % 2 == 1 ? fields >> 4 : fields & 0xf;
            values = __builtin_convertvector(fields, Floats) * (own.scales + first)[row] +
                     (own.offsets + first)[row];
          }
          visit(from + row, (chunk * kChunkSpans + static_cast<int>(span)) * kSpanVectors + vector,
                values);
        }
      }
    }
  }

  const Activations& x_;
  const WeightOperand& weight_;
  const Layout layout_ = weight_.layout;
  const Range tiles_;
  const Range chunks_;
  const int first_col_ = chunks_.first * kChunkCols;
  const int cols_ = chunks_.count * kChunkCols;
  int first_row_ = 0;
  Distance ahead_{};  // To the blocks that are prefetched.
  Params params_[kPanelChunks][kChunkSpans];
};

}  // namespace nybble::gemm
