// How every GPU kernel keeps a matrix in shared memory: in slabs of 128 bytes by some rows, with
// the 16-byte pieces of each row permuted by the 128-byte swizzle. Tensor copies write this form,
// and wgmma and ldmatrix read it without bank conflicts.
#pragma once

#include "formats/layout.h"

namespace nybble {

inline constexpr int kSlabRowBytes = 128;
inline constexpr int kSlabCols = kSlabRowBytes / 2;  ///< Of 16-bit values.
inline constexpr int kChunkSlabs = kChunkCols / kSlabCols;
inline constexpr int kSwizzleBytes = 8 * kSlabRowBytes;  ///< The first slab is aligned to this.

/// The slabs that a chunk of x takes.
NYBBLE_HD constexpr int chunk_slabs(const Layout& layout) {
  return layout.takes_bytes() ? 1 : kChunkSlabs;
}

/// Where a byte of a row is, in its slab.
NYBBLE_HD constexpr int slab_offset(unsigned row, unsigned byte) {
  return static_cast<int>(row * kSlabRowBytes + (byte ^ row % 8 * 16));
}

struct Slabs {
  int rows = 0;
  int count = 0;

  NYBBLE_HD constexpr int slab_bytes() const { return rows * kSlabRowBytes; }
  NYBBLE_HD constexpr int bytes() const { return count * slab_bytes(); }

  /// The offset of a token's column, counted from the first slab's first.
  NYBBLE_HD constexpr int offset(int token, unsigned col) const {
    return slab_offset(col / kSlabCols * rows + token, col % kSlabCols * 2);
  }
};

}  // namespace nybble
