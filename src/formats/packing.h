// Moves weights into and out of the packed layout. Each function handles one pair of rows over one
// group, and is run over all of them by `for_each`.
#pragma once

#include <algorithm>
#include <cmath>

#include "formats/layout.h"
#include "formats/number.h"
#include "formats/quantizer.h"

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

  NYBBLE_HD int64_t scale_at(int row, int group) const {
    return params_at(row, group) +
           Layout::scale_offset(group % layout.block_groups, row % kTileRows);
  }

  NYBBLE_HD int64_t zero_at(int row, int group) const {
    return params_at(row, group) +
           Layout::zero_offset(layout.block_groups, group % layout.block_groups, row % kTileRows);
  }

  NYBBLE_HD int64_t cell_at(int row, int span, int t) const {
    return layout.codes_at(span / kChunkSpans, row / kTileRows) +
           cell_offset(layout.bits, row % kTileRows, span % kChunkSpans, t);
  }

  NYBBLE_HD int64_t params_at(int row, int group) const {
    return layout.params_at(group / layout.block_groups, row / kTileRows);
  }
};

/// A source for `Pack`: codes that the caller made.
struct GivenCodes {
  TensorView codes;
  TensorView scales;
  TensorView zeros;

  NYBBLE_HD GroupParams params(const Pieces& pieces, int64_t row, const Piece& piece) const {
    const WeightSpec& spec = pieces.spec;
    const int group = pieces.source_group(piece.group);
    return {load_at(scales, row, group), spec.has_zeros
                                             ? static_cast<int>(load_at(zeros, row, group))
                                             : symmetric_zero(spec.bits)};
  }

  NYBBLE_HD int code(const WeightSpec& /*spec*/, int64_t row, int col,
                     GroupParams /*group*/) const {
    return static_cast<const uint8_t*>(codes.data)[offset_of(codes, row, col)];
  }
};

/// A source for `Pack`: floating-point values, quantized on the way.
struct RoundedValues {
  TensorView values;

  NYBBLE_HD GroupParams params(const Pieces& pieces, int64_t row, const Piece& piece) const {
    const WeightSpec& spec = pieces.spec;
    const int first = piece.spans.first * kSpanCols;
    const int end = std::min(first + piece.spans.count * kSpanCols, static_cast<int>(spec.k));
    float low = 0;
    float high = 0;
    for (int col = first; col < end; ++col) {
      const float value = load_at(values, row, col);
      low = std::min(low, value);
      high = std::max(high, value);
    }
    return Quantizer{spec.bits, spec.has_zeros}.params(low, high);
  }

  NYBBLE_HD int code(const WeightSpec& spec, int64_t row, int col, GroupParams group) const {
    return Quantizer{spec.bits, spec.has_zeros}.code(load_at(values, row, col), group);
  }
};

/// Writes every byte of a packed weight. Padding gets code 0, and whole groups of it scale 0.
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
        const uint64_t even_cell = gather_cell(piece.row, span, t, even);
        const uint64_t odd_cell = gather_cell(piece.row + 1, span, t, odd);
        if (bits == 8) cell(piece.row, span, t) = even_cell;
        cell(piece.row + 1, span, t) = bits == 8 ? odd_cell : even_cell | odd_cell << 4;
      }
    }
  }

 private:
  NYBBLE_HD GroupParams pack_params(const Piece& piece, int row) const {
    const GroupParams group = pieces.holds(row, piece.group)
                                  ? source.params(pieces, pieces.source_row(row), piece)
                                  : GroupParams{};
    store_from_float(packed + pieces.scale_at(row, piece.group), pieces.spec.dtype, 0, group.scale);
    return group;
  }

  NYBBLE_HD uint64_t gather_cell(int row, int span, int t, GroupParams group) const {
    uint64_t codes = 0;
    for (int byte = 0; byte < kCellBytes; ++byte) {
      const int col = pieces.source_col(span * kSpanCols + cell_column(t, byte));
      if (row >= pieces.spec.n || col < 0) continue;
      codes |= static_cast<uint64_t>(source.code(pieces.spec, pieces.source_row(row), col, group))
               << (8 * byte);
    }
    return codes;
  }

  NYBBLE_HD uint64_t& cell(int row, int span, int t) const {
    return *reinterpret_cast<uint64_t*>(packed + pieces.cell_at(row, span, t));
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
    const float scale = load_as_float(packed + pieces.scale_at(row, piece.group), spec.dtype, 0);
    const auto zero = static_cast<float>(
        pieces.layout.zero(packed + pieces.params_at(row, piece.group),
                           piece.group % pieces.layout.block_groups, row % kTileRows));
    const int64_t source_row = pieces.source_row(row);
    if (scales.data != nullptr) store_at(scales, source_row, piece.group, scale);
    if (zeros.data != nullptr) store_at(zeros, source_row, piece.group, zero);
    for (int span = piece.spans.first; span < piece.spans.first + piece.spans.count; ++span) {
      for (int t = 0; t < kPairLanes; ++t) {
        const uint8_t* cell = packed + pieces.cell_at(row, span, t);
        for (int byte = 0; byte < kCellBytes; ++byte) {
          const int col = pieces.source_col(span * kSpanCols + cell_column(t, byte));
          if (col < 0) continue;
          const auto code = static_cast<float>(field_of(spec.bits, row, cell[byte]));
          if (codes.data != nullptr) store_at(codes, source_row, col, code);
          if (values.data != nullptr) store_at(values, source_row, col, (code - zero) * scale);
        }
      }
    }
  }
};

/// A search for `find_first`: an element whose magnitude is over `limit`, or NaN.
struct OutOfRange {
  TensorView matrix;
  float limit = 0;

  NYBBLE_HD float value(int64_t index) const {
    return load_at(matrix, index / matrix.shape[1], index % matrix.shape[1]);
  }

  NYBBLE_HD bool matches(float value) const { return !(fabsf(value) <= limit); }
};

}  // namespace nybble
