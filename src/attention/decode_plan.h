// How the decode kernel (decode_kernel.cuh) lays out a block. Planning makes no CUDA call.
#pragma once

#include "attention/feed_plan.h"

namespace nybble::attn {

inline constexpr int kDecodeWarps = 4;  ///< That multiply.

/// The sizes in an instance of the kernel.
struct DecodeSizes {
  int d = 0;  ///< 64, 128, 256 or 576. Smaller heads are padded with zeros.
  int value_bytes = 0;

  static constexpr DecodeSizes of(int d, int value_bytes) {
    return {d <= 64             ? 64
            : d <= 128          ? 128
            : d <= kMaxHeadSize ? kMaxHeadSize
                                : kMlaKeySize,
            value_bytes};
  }

  constexpr int warp_cols() const { return smaller(d, 128); }
  constexpr int col_warps() const { return d / warp_cols(); }

  /// Of a warp.
  constexpr int step_keys() const {
    return value_bytes == 2 && d > 64 && d != kMlaKeySize ? 16 : 32;
  }
  constexpr int tile_keys() const { return kDecodeWarps / col_warps() * step_keys(); }

  constexpr int k_slabs() const { return ceil_div(d * value_bytes, kSlabRowBytes); }
  constexpr int q_slabs() const { return d / kSlabCols; }
  constexpr int q_bytes() const { return q_slabs() * kWarpRows * kSlabRowBytes; }  ///< Of a warp.
  constexpr int sum_bytes() const { return kWarpRows * warp_cols() * 4; }          ///< Of a warp.

  /// For all warps' scores, if they divide the columns.
  constexpr int trade_bytes() const {
    return col_warps() > 1 ? kDecodeWarps * kWarpRows * step_keys() * 4 : 0;
  }
};

/// The warps divide a unit's rows, its columns, and each tile's keys, in that order.
struct DecodePlan : FeedPlan {
  int row_warps = 1;
  int key_shift = 0;  ///< log2 of the warps that divide the keys.

  // With e4m3 keys, the queries in fp16 and their scales. Then each warp's RowTotals, and its
  // scores.
  int q_offset = 0;
  int scales_offset = 0;
  int totals_offset = 0;
  int trades_offset = 0;
};

DecodePlan make_decode_plan(const Problem& problem, const GpuInfo& gpu, int most_rows,
                            bool may_split);

}  // namespace nybble::attn
