// The packed layout of a weight, which every back end reads.
//
// A weight is cut into blocks of one tile (16 rows) by one chunk (128 columns). Two arrays follow
// each other, both indexed [chunk][tile], so that any run of tiles is one copy:
//
//   codes    256 * bits bytes a block, in an order that block.h gives
//   params   a block's scales, [group][row], then its zero points, [group][row], if it has any.
//            Per-channel weights store the params of chunk 0 only.
//
// Weights that tensor cores take as they are stored have one fp32 scale a row in place of params.
#pragma once

#include <cstdint>

#include "formats/block.h"

namespace nybble {

inline constexpr int kScaleBytes = 2;

struct Layout {
  int bits = 0;  ///< That are stored for a value.
  int tiles = 0;
  int chunks = 0;
  int block_groups = 0;  ///< Groups in a block: 1, 2 or 4.
  bool per_channel = false;
  bool has_zeros = false;
  Scheme scheme = Scheme::kWeightOnly;

  static constexpr Layout of(const WeightSpec& spec) {
    const bool per_channel = spec.group_size == WeightSpec::kPerChannel;
    return {stored_bits(scheme_of(spec), spec.bits),
            static_cast<int>(ceil_div(spec.n, kTileRows)),
            static_cast<int>(ceil_div(spec.packed_k(), kChunkCols)),
            per_channel ? 1 : kChunkCols / spec.group_size,
            per_channel,
            spec.has_zeros,
            scheme_of(spec)};
  }

  /// The blocks of an unquantized weight, which kernels cut from it as they copy.
  static constexpr Layout dense(int64_t n, int64_t k, int bits) {
    return {bits, static_cast<int>(ceil_div(n, kTileRows)),
            static_cast<int>(ceil_div(k, kChunkCols))};
  }

  NYBBLE_HD constexpr bool is_dense() const { return block_groups == 0; }

  /// Whether x is int8 or e4m3.
  NYBBLE_HD constexpr bool takes_bytes() const { return scheme != Scheme::kWeightOnly; }

  NYBBLE_HD constexpr int code_bytes() const { return block_code_bytes(bits); }

  NYBBLE_HD constexpr int param_bytes() const {
    if (is_in_cores(scheme)) return 0;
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

  /// Where a row's fp32 scale is, in a weight that has those.
  NYBBLE_HD constexpr int64_t row_scale_at(int row) const { return codes_at(chunks, 0) + 4 * row; }

  NYBBLE_HD constexpr int64_t total_bytes() const {
    return is_in_cores(scheme) ? row_scale_at(tiles * kTileRows) : params_at(chunks - 1, tiles);
  }
};

/// The tables of a reordered weight (column_order.h), or null.
inline const int32_t* column_map(const WeightSpec& spec, const void* packed) {
  if (spec.sorted_k == 0) return nullptr;
  return reinterpret_cast<const int32_t*>(static_cast<const char*>(packed) +
                                          Layout::of(spec).total_bytes());
}

}  // namespace nybble
