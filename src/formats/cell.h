// Reads and writes one cell of a block (block.h), as eight codes in the bytes of a word.
#pragma once

#include "formats/block.h"

namespace nybble {

struct Cell {
  static constexpr uint64_t kOnes = 0x0101010101010101;

  Scheme scheme;
  int bits;  ///< That are stored.
  int row;   ///< In the block.
  int span;  ///< In the block.
  int t;

  NYBBLE_HD uint64_t read(const uint8_t* block) const {
    if (scheme == Scheme::kSparse) return read_sparse(block) ^ signs();
    const uint64_t stored = *reinterpret_cast<const uint64_t*>(block + offset());
    return bits == 4 ? stored >> (row % 2 * 4) & 0xf * kOnes : stored ^ signs();
  }

  /// A pair's even row is written first. Sparse codes must keep their pattern.
  NYBBLE_HD void write(uint8_t* block, uint64_t codes) const {
    if (scheme == Scheme::kSparse) return write_sparse(block, codes ^ signs());
    uint64_t& stored = *reinterpret_cast<uint64_t*>(block + offset());
    stored = bits == 4 && row % 2 == 1 ? stored | codes << 4 : codes ^ signs();
  }

  /// Where it is stored. A sparse row has no whole cells.
  NYBBLE_HD int offset() const {
    return is_in_cores(scheme) ? core_offset(bits, row, span * kSpanCols + t * kCellBytes)
                               : cell_offset(bits, row, span, t);
  }

 private:
  NYBBLE_HD uint64_t signs() const { return sums_integers(scheme) ? 0x80 * kOnes : 0; }

  NYBBLE_HD int kept_offset() const { return core_offset(bits, row, 4 * (span * kPairLanes + t)); }
  NYBBLE_HD int places_offset() const {
    return core_offset(bits, row, kSparseKept + span * kPairLanes + t);
  }

  NYBBLE_HD uint64_t read_sparse(const uint8_t* block) const {
    const int places = block[places_offset()];
    uint64_t values = 0;
    for (int i = 0; i < 4; ++i)
      values |= uint64_t{block[kept_offset() + i]} << (i / 2 * 32 + (places >> 2 * i & 3) * 8);
    return values;
  }

  // The two places rise. Where fewer than two values are not zero, zeros make up the number.
  NYBBLE_HD void write_sparse(uint8_t* block, uint64_t values) const {
    int places = 0;
    for (int half = 0; half < 2; ++half) {
      const auto at = [&](int place) -> uint8_t { return values >> (half * 32 + place * 8); };
      const int first = at(0) != 0 ? 0 : at(1) != 0 ? 1 : 2;
      int second = first + 1;
      while (second < 3 && at(second) == 0) ++second;
      block[kept_offset() + 2 * half] = at(first);
      block[kept_offset() + 2 * half + 1] = at(second);
      places |= (first | second << 2) << (4 * half);
    }
    block[places_offset()] = places;
  }
};

}  // namespace nybble
