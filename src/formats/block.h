// Where the codes lie in a block of 16 rows by 128 columns.
//
// They are the tensor cores' A operand, whose rows g and g + 8 are the block's rows 2g and 2g + 1,
// called a pair. A row's span of 32 columns has four cells of eight codes. There are two orders.
//
// Codes that are decoded in registers lie by lanes. Lane 4g + t has cell t of pair g: the columns
// that the operand gives it (`cell_column`). A lane's cells lie two together, so that a warp reads
// 512 adjacent bytes at a time. With 4 bits, a pair shares its cells: the even row has the low
// nibbles and the odd row the high ones. The odd row's zero point is stored the same way.
//
// Codes that tensor cores take as they are lie in cores of eight rows by 16 bytes, which wgmma and
// ldmatrix read. The even rows' cores come first. int8 is stored with its sign. A sparse row has
// the 64 values that it keeps, then a nibble for each two: their two places among four.
#pragma once

#include <cstdint>
#include <type_traits>

#include "nybble/weight.h"
#include "runtime/host_device.h"

namespace nybble {

inline constexpr int kTileRows = 16;
inline constexpr int kTilePairs = kTileRows / 2;
inline constexpr int kChunkCols = 128;
inline constexpr int kSpanCols = 32;
inline constexpr int kChunkSpans = kChunkCols / kSpanCols;
inline constexpr int kCellBytes = 8;
inline constexpr int kPairLanes = 4;
inline constexpr int kCoreRowBytes = 16;
inline constexpr int kCoreBytes = kTilePairs * kCoreRowBytes;
inline constexpr int kSparseKept = kChunkCols / 2;

enum class Scheme { kWeightOnly, kW4A8, kW8A8, kSparse, kFp8 };

NYBBLE_HD constexpr Scheme scheme_of(const WeightSpec& spec) {
  if (spec.inputs == Inputs::k16Bit) return Scheme::kWeightOnly;
  if (spec.inputs == Inputs::kE4M3) return Scheme::kFp8;
  return spec.bits == 4 ? Scheme::kW4A8 : spec.sparse ? Scheme::kSparse : Scheme::kW8A8;
}

/// Calls `function.operator()<kScheme>()` with a scheme that has 8-bit activations.
template <class Function>
void dispatch_byte_scheme(Scheme scheme, const Function& function) {
  switch (scheme) {
    case Scheme::kW4A8: return function.template operator()<Scheme::kW4A8>();
    case Scheme::kSparse: return function.template operator()<Scheme::kSparse>();
    case Scheme::kFp8: return function.template operator()<Scheme::kFp8>();
    default: return function.template operator()<Scheme::kW8A8>();
  }
}

NYBBLE_HD constexpr bool is_in_cores(Scheme scheme) { return scheme >= Scheme::kW8A8; }

/// Whether the sums over all of k are exact integers.
NYBBLE_HD constexpr bool sums_integers(Scheme scheme) {
  return scheme == Scheme::kW8A8 || scheme == Scheme::kSparse;
}

template <Scheme kScheme>
using SumOf = std::conditional_t<sums_integers(kScheme), int, float>;

NYBBLE_HD constexpr int stored_bits(Scheme scheme, int bits = 8) {
  return scheme == Scheme::kSparse ? 5 : scheme == Scheme::kW4A8 ? 4 : bits;
}

NYBBLE_HD constexpr int block_code_bytes(int bits) { return kTileRows * kChunkCols * bits / 8; }

NYBBLE_HD constexpr int symmetric_zero(int bits) { return 1 << (bits - 1); }

/// The column, within its span, of a byte of cell `t`. For 16-bit inputs, adjacent columns are two
/// bytes apart, so that one mask moves both into the halves of a register.
NYBBLE_HD constexpr int cell_column(Scheme scheme, int t, int byte) {
  if (is_in_cores(scheme)) return t * kCellBytes + byte;
  if (scheme == Scheme::kW4A8) return byte / 4 * 16 + 4 * t + byte % 4;
  return byte / 4 * 16 + byte % 2 * 8 + 2 * t + byte / 2 % 2;
}

/// In the order by lanes, where a row has cell `t` of `span`.
NYBBLE_HD constexpr int cell_offset(int bits, int row, int span, int t) {
  const int cell = bits == 4 ? span : 2 * span + row % 2;
  const int lane = row / 2 * kPairLanes + t;
  return cell / 2 * 512 + lane * 16 + cell % 2 * kCellBytes;
}

/// In the order by cores, where a byte of a row is.
NYBBLE_HD constexpr int core_offset(int bits, int row, int byte) {
  return row % 2 * (block_code_bytes(bits) / 2) + byte / kCoreRowBytes * kCoreBytes +
         row / 2 * kCoreRowBytes + byte % kCoreRowBytes;
}

/// The code or zero point of `row` in a stored byte.
NYBBLE_HD constexpr int field_of(int bits, int row, int byte) {
  return bits == 8 ? byte : byte >> (row % 2 * 4) & 0xf;
}

/// The byte stored for the odd row of a pair.
NYBBLE_HD constexpr int odd_byte(int bits, int even, int odd) {
  return bits == 8 ? odd : even | odd << 4;
}

}  // namespace nybble
