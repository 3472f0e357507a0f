// Moves weights into and out of the packed layout. Each function handles one pair of rows over one
// group, and is run over all of them by `for_each`.
#pragma once

#include <algorithm>
#include <cmath>

#include "formats/cell.h"
#include "formats/layout.h"
#include "formats/quantizer.h"
#include "numbers/number.h"

namespace nybble {

/// One pair of rows over one group, padding included.
struct Piece {
  int row = 0;  ///< The even one.
  int group = 0;
  Range spans;
};

/// Cuts a weight into pieces and finds their bytes.
struct Pieces {
  WeightSpec spec;
  const int32_t* tables = nullptr;  ///< Those of a reordered weight.
  Layout layout = Layout::of(spec);

  // Where a packed row, column (or -1, for padding) and group come from.
  NYBBLE_HD int64_t source_row(int row) const {
    return spec.paired ? row % 2 * (spec.n / 2) + row / 2 : row;
  }
  NYBBLE_HD int source_col(int col) const {
    return col >= spec.packed_k() ? -1 : tables != nullptr ? tables[col] : col;
  }
  NYBBLE_HD int source_group(int group) const {
    return tables != nullptr ? tables[spec.sorted_k + group] : group;
  }

  NYBBLE_HD int groups() const {
    return layout.per_channel ? 1 : layout.chunks * layout.block_groups;
  }

  NYBBLE_HD int64_t count() const { return int64_t{layout.tiles} * kTilePairs * groups(); }

  NYBBLE_HD Piece operator[](int64_t index) const {
    const int pairs = layout.tiles * kTilePairs;
    const int group = static_cast<int>(index / pairs);
    const int spans = layout.chunks * kChunkSpans / groups();
    return {static_cast<int>(index % pairs) * 2, group, {group * spans, spans}};
  }

  NYBBLE_HD bool holds(int row, int group) const { return row < spec.n && group < spec.groups(); }

  NYBBLE_HD DType scale_dtype() const {
    return is_in_cores(layout.scheme) ? DType::kFloat32 : spec.dtype;
  }

  NYBBLE_HD int64_t scale_at(int row, int group) const {
    if (is_in_cores(layout.scheme)) return layout.row_scale_at(row);
    return params_at(row, group) +
           Layout::scale_offset(group % layout.block_groups, row % kTileRows);
  }

  NYBBLE_HD int64_t zero_at(int row, int group) const {
    return params_at(row, group) +
           Layout::zero_offset(layout.block_groups, group % layout.block_groups, row % kTileRows);
  }

  NYBBLE_HD int64_t block_at(int row, int span) const {
    return layout.codes_at(span / kChunkSpans, row / kTileRows);
  }

  NYBBLE_HD Cell cell(int row, int span, int t) const {
    return {layout.scheme, layout.bits, row % kTileRows, span % kChunkSpans, t};
  }

  NYBBLE_HD int source_col(int span, int t, int byte) const {
    return source_col(span * kSpanCols + cell_column(layout.scheme, t, byte));
  }

  NYBBLE_HD int64_t params_at(int row, int group) const {
    return layout.params_at(group / layout.block_groups, row / kTileRows);
  }
};

/// An element of a matrix of codes. int8 gets the zero point of uint8.
NYBBLE_HD int code_at(const TensorView& codes, int64_t row, int64_t col) {
  const int byte = static_cast<const uint8_t*>(codes.data)[offset_of(codes, row, col)];
  return codes.dtype == DType::kInt8 ? byte ^ 0x80 : byte;
}

/// A source for `Pack`: codes that the caller made.
struct GivenCodes {
  TensorView codes;
  TensorView scales;
  TensorView zeros;

  NYBBLE_HD GroupParams params(const Pieces& pieces, int64_t row, const Piece& piece) const {
    const WeightSpec& spec = pieces.spec;
    const int group = pieces.source_group(piece.group);
    return {load_at(scales, row, group),
            spec.has_zeros ? static_cast<int>(load_at(zeros, row, group)) : implied_zero(spec)};
  }

  NYBBLE_HD int code(const WeightSpec& /*spec*/, int64_t row, int col,
                     GroupParams /*group*/) const {
    return code_at(codes, row, col);
  }
};

/// A source for `Pack`: floating-point values, quantized on the way.
struct RoundedValues {
  TensorView values;
  float range = 0;  ///< A magnitude that every group's scale must cover.

  NYBBLE_HD GroupParams params(const Pieces& pieces, int64_t row, const Piece& piece) const {
    const WeightSpec& spec = pieces.spec;
    const int first = piece.spans.first * kSpanCols;
    const int end = std::min(first + piece.spans.count * kSpanCols, static_cast<int>(spec.k));
    float low = 0;
    float high = range;
    for (int col = first; col < end; ++col) {
      const float value = load_at(values, row, col);
      low = std::min(low, value);
      high = std::max(high, value);
    }
    return Quantizer{spec}.params(low, high);
  }

  NYBBLE_HD int code(const WeightSpec& spec, int64_t row, int col, GroupParams group) const {
    if (spec.sparse && is_pruned(row, col)) return group.zero;
    return Quantizer{spec}.code(load_at(values, row, col), group);
  }

 private:
  // Of equal magnitudes, the first is kept.
  NYBBLE_HD bool is_pruned(int64_t row, int col) const {
    const float size = fabsf(load_at(values, row, col));
    int ahead = 0;
    for (int other = col / 4 * 4; other < smaller<int64_t>(col / 4 * 4 + 4, values.shape[1]);
         ++other) {
      const float other_size = fabsf(load_at(values, row, other));
      ahead += other_size > size || (other_size == size && other < col) ? 1 : 0;
    }
    return ahead >= 2;
  }
};

/// Writes every byte of a packed weight. Padding gets the implied zero, and whole groups of it
/// scale 0.
template <class Source>
struct Pack {
  Pieces pieces;
  Source source;
  uint8_t* packed = nullptr;

  NYBBLE_HD void operator()(int64_t index) const {
    const Piece piece = pieces[index];
    const int bits = pieces.spec.bits;
    const GroupParams even = pack_params(piece, piece.row);
    const GroupParams odd = pack_params(piece, piece.row + 1);
    if (pieces.spec.has_zeros) {
      packed[pieces.zero_at(piece.row, piece.group)] = even.zero;
      packed[pieces.zero_at(piece.row + 1, piece.group)] = odd_byte(bits, even.zero, odd.zero);
    }
    for (int span = piece.spans.first; span < piece.spans.first + piece.spans.count; ++span) {
      for (int t = 0; t < kPairLanes; ++t) {
        pack_cell(piece.row, span, t, even);
        pack_cell(piece.row + 1, span, t, odd);
      }
    }
  }

 private:
  NYBBLE_HD GroupParams pack_params(const Piece& piece, int row) const {
    const GroupParams group = pieces.holds(row, piece.group)
                                  ? source.params(pieces, pieces.source_row(row), piece)
                                  : GroupParams{};
    store_from_float(packed + pieces.scale_at(row, piece.group), pieces.scale_dtype(), 0,
                     group.scale);
    return group;
  }

  NYBBLE_HD void pack_cell(int row, int span, int t, GroupParams group) const {
    uint64_t codes = 0;
    for (int byte = 0; byte < kCellBytes; ++byte) {
      const int col = pieces.source_col(span, t, byte);
      const int code = row < pieces.spec.n && col >= 0
                           ? source.code(pieces.spec, pieces.source_row(row), col, group)
                           : implied_zero(pieces.spec);
      codes |= static_cast<uint64_t>(code) << (8 * byte);
    }
    pieces.cell(row, span, t).write(packed + pieces.block_at(row, span), codes);
  }
};

/// Reads a packed weight into each of the matrices that has data.
struct Unpack {
  Pieces pieces;
  const uint8_t* packed = nullptr;
  MutableTensorView codes{};
  MutableTensorView scales{};
  MutableTensorView zeros{};
  MutableTensorView values{};

  NYBBLE_HD void operator()(int64_t index) const {
    const Piece piece = pieces[index];
    for (int row = piece.row; row < piece.row + 2; ++row) {
      if (pieces.holds(row, piece.group)) unpack_row(piece, row);
    }
  }

 private:
  NYBBLE_HD void unpack_row(const Piece& piece, int row) const {
    const WeightSpec& spec = pieces.spec;
    const float scale =
        load_as_float(packed + pieces.scale_at(row, piece.group), pieces.scale_dtype(), 0);
    const auto zero = static_cast<float>(
        spec.has_zeros
            ? pieces.layout.zero(packed + pieces.params_at(row, piece.group),
                                 piece.group % pieces.layout.block_groups, row % kTileRows)
            : implied_zero(spec));
    const int64_t source_row = pieces.source_row(row);
    if (scales.data != nullptr) store_at(scales, source_row, piece.group, scale);
    if (zeros.data != nullptr) store_at(zeros, source_row, piece.group, zero);
    for (int span = piece.spans.first; span < piece.spans.first + piece.spans.count; ++span) {
      for (int t = 0; t < kPairLanes; ++t) {
        const uint64_t cell = pieces.cell(row, span, t).read(packed + pieces.block_at(row, span));
        for (int byte = 0; byte < kCellBytes; ++byte) {
          const int col = pieces.source_col(span, t, byte);
          if (col < 0) continue;
          const auto code = static_cast<uint8_t>(cell >> (8 * byte));
          if (codes.data != nullptr)
            static_cast<uint8_t*>(codes.data)[offset_of(codes, source_row, col)] = code;
          if (values.data == nullptr) continue;
          const float steps =
              spec.inputs == Inputs::kE4M3 ? E4M3{code}.value() : static_cast<float>(code) - zero;
          store_at(values, source_row, col, steps * scale);
        }
      }
    }
  }
};

}  // namespace nybble
