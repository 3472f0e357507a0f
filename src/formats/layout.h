// The packed layout of a weight, which every back end reads.
//
// A weight is cut into blocks of one tile (16 rows) by one chunk (128 columns). Two arrays follow
// each other, both indexed [chunk][tile], so that any run of tiles is one copy:
//
//   codes    256 * bits bytes a block
//   params   a block's scales, [group][row], then its zero points, [group][row], if it has any.
//            Per-channel weights store the params of chunk 0 only.
//
// Codes lie in the order of the tensor cores' A operand (the same for mma.sync m16n8k16 and wgmma).
// The operand's rows g and g + 8 are the tile's rows 2g and 2g + 1, called a pair. Lane 4g + t
// holds that pair's columns 2t, 2t + 1, 2t + 8 and 2t + 9 of every 16. What one lane holds of one
// row over a span of 32 columns is a cell of 8 bytes. A lane's cells lie two together, so that a
// warp reads 512 adjacent bytes at a time.
//
// With 4 bits, a pair shares its cells: the even row has the low nibbles and the odd row the high
// ones. The odd row's zero point is stored the same way, with the even row's in its low nibble.
#pragma once

#include <cstdint>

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
inline constexpr int kScaleBytes = 2;

NYBBLE_HD constexpr int block_code_bytes(int bits) { return kTileRows * kChunkCols * bits / 8; }

/// Where in a block's codes lane `t` of a row's pair has its cell for `span`.
NYBBLE_HD constexpr int cell_offset(int bits, int row, int span, int t) {
  const int cell = bits == 4 ? span : 2 * span + row % 2;
  const int lane = row / 2 * kPairLanes + t;
  return cell / 2 * 512 + lane * 16 + cell % 2 * kCellBytes;
}

/// The column, within its span, of a byte of lane `t`'s cell. Adjacent columns are two bytes apart,
/// so that one mask moves both into the halves of a register.
NYBBLE_HD constexpr int cell_column(int t, int byte) {
  return byte / 4 * 16 + byte % 2 * 8 + 2 * t + byte / 2 % 2;
}

/// The code or zero point of `row` in a stored byte.
NYBBLE_HD constexpr int field_of(int bits, int row, int byte) {
  return bits == 8 ? byte : byte >> (row % 2 * 4) & 0xf;
}

/// The byte stored for the odd row of a pair.
NYBBLE_HD constexpr int odd_byte(int bits, int even, int odd) {
  return bits == 8 ? odd : even | odd << 4;
}

NYBBLE_HD constexpr int symmetric_zero(int bits) { return 1 << (bits - 1); }

struct Layout {
  int bits = 0;
  int tiles = 0;
  int chunks = 0;
  int block_groups = 0;  ///< Groups in a block: 1, 2 or 4.
  bool per_channel = false;
  bool has_zeros = false;

  static constexpr Layout of(const WeightSpec& spec) {
    const bool per_channel = spec.group_size == WeightSpec::kPerChannel;
    return {spec.bits,
            static_cast<int>(ceil_div(spec.n, kTileRows)),
            static_cast<int>(ceil_div(spec.packed_k(), kChunkCols)),
            per_channel ? 1 : kChunkCols / spec.group_size,
            per_channel,
            spec.has_zeros};
  }

  /// The blocks of an unquantized weight, which kernels cut from it as they copy.
  static constexpr Layout dense(int64_t n, int64_t k, int bits) {
    return {bits, static_cast<int>(ceil_div(n, kTileRows)),
            static_cast<int>(ceil_div(k, kChunkCols))};
  }

  NYBBLE_HD constexpr bool is_dense() const { return block_groups == 0; }

  NYBBLE_HD constexpr int code_bytes() const { return block_code_bytes(bits); }

  NYBBLE_HD constexpr int param_bytes() const {
    return block_groups * kTileRows * (kScaleBytes + (has_zeros ? 1 : 0));
  }

  NYBBLE_HD constexpr int64_t codes_at(int chunk, int tile) const {
    return (int64_t{chunk} * tiles + tile) * code_bytes();
  }

  NYBBLE_HD constexpr int64_t params_at(int chunk, int tile) const {
    return codes_at(chunks, 0) + (int64_t{per_channel ? 0 : chunk} * tiles + tile) * param_bytes();
  }

  /// Offsets within a block's params.
  NYBBLE_HD static constexpr int scale_offset(int group, int row) {
    return (group * kTileRows + row) * kScaleBytes;
  }
  NYBBLE_HD static constexpr int zero_offset(int block_groups, int group, int row) {
    return scale_offset(block_groups, 0) + group * kTileRows + row;
  }

  /// A zero point, from a block's params.
  NYBBLE_HD constexpr int zero(const uint8_t* params, int group, int row) const {
    return has_zeros ? field_of(bits, row, params[zero_offset(block_groups, group, row)])
                     : symmetric_zero(bits);
  }

  NYBBLE_HD constexpr int64_t total_bytes() const { return params_at(chunks - 1, tiles); }
};

/// The tables of a reordered weight (column_order.h), or null.
inline const int32_t* column_map(const WeightSpec& spec, const void* packed) {
  if (spec.sorted_k == 0) return nullptr;
  return reinterpret_cast<const int32_t*>(static_cast<const char*>(packed) +
                                          Layout::of(spec).total_bytes());
}

}  // namespace nybble
