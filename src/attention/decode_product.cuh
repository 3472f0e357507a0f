// One warp's products in the decode kernel: 16 rows against a step of keys, on mma.sync. Where
// heads have over 128 columns, several warps divide them, and add up their scores.
#pragma once

#include "attention/decode_plan.h"
#include "attention/softmax.cuh"
#include "device/vector.cuh"
#include "ptx/mma.cuh"
#include "ptx/sync.cuh"

namespace nybble::attn {

template <class Kv_, int kD_>
struct DecodeShape {
  using Kv = Kv_;
  static constexpr bool kNarrow = sizeof(Kv) == 1;
  using T = std::conditional_t<kNarrow, Float16, Kv>;  ///< In the products.

  static constexpr int kD = kD_;
  static constexpr int kCols = DecodeSizes{kD, sizeof(Kv)}.warp_cols();
  static constexpr int kColWarps = DecodeSizes{kD, sizeof(Kv)}.col_warps();
  static constexpr int kStepKeys = DecodeSizes{kD, sizeof(Kv)}.step_keys();
  static constexpr int kTileKeys = DecodeSizes{kD, sizeof(Kv)}.tile_keys();
  static constexpr int kKSlabs = DecodeSizes{kD, sizeof(Kv)}.k_slabs();
  static constexpr int kQSlabs = DecodeSizes{kD, sizeof(Kv)}.q_slabs();
  static constexpr int kQBytes = DecodeSizes{kD, sizeof(Kv)}.q_bytes();
  static constexpr int kSumBytes = DecodeSizes{kD, sizeof(Kv)}.sum_bytes();
  static constexpr int kTradeBytes = DecodeSizes{kD, sizeof(Kv)}.trade_bytes();
  static constexpr int kQSlabRows = kWarpRows;
  static constexpr bool kForWgmma = false;
  static constexpr int kTileSlots = 1;
};

/// e4m3 keys and values are widened to fp16 in registers. A lane then has four adjacent columns,
/// where the instruction expects two pairs, so queries and sums take a matching order.
template <class Shape>
class StepProduct {
  using T = typename Shape::T;
  static constexpr bool kNarrow = Shape::kNarrow;
  static constexpr int kCols = Shape::kCols;
  static constexpr int kKeys = Shape::kStepKeys;
  static constexpr int kSize = sizeof(typename Shape::Kv);
  static constexpr int kColWarps = Shape::kColWarps;
  static constexpr int kOwnSteps = kCols * kSize / 32;
  static constexpr int kSlabBytes = Shape::kTileKeys * kSlabRowBytes;
  static constexpr int kQSlabBytes = kWarpRows * kSlabRowBytes;

 public:
  /// Stores eight columns of a query in that order.
  __device__ static void put_query(ptx::SharedAddress slabs, int row, int col, uint4 eight) {
    const ptx::SharedAddress slab = slabs + col / kSlabCols * kQSlabBytes;
    const int byte = col % kSlabCols / 16 * 32 + col % 16;
    ptx::shared_at<uint2>(slab + slab_offset(row, byte)) = {eight.x, eight.z};
    ptx::shared_at<uint2>(slab + slab_offset(row, byte + 16)) = {eight.y, eight.w};
  }

  /// Rows from `rows` on repeat the last one. `trades` has `Shape::kTradeBytes`.
  __device__ StepProduct(int v_offset, int rows, int warp, int key_shift, ptx::SharedAddress trades)
      : warp_(warp), key_shift_(key_shift), trades_(trades) {
    const int lane = threadIdx.x % 32;
    const int first_slab = col_warp() * kCols * kSize / kSlabRowBytes;
    q_ = ptx::pinned(col_warp() * kCols / kSlabCols * kQSlabBytes +
                     slab_offset(max(min(lane % 16, rows - 1), 0), lane / 16 * 16));
    k_ = ptx::pinned(first_slab * kSlabBytes +
                     slab_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16));
    v_ = ptx::pinned(v_offset + first_slab * kSlabBytes + slab_offset(lane % 16, lane / 16 * 16));
  }

  using Sums = float[kCols / 2];

  /// `keys` is the step's first row, in the tile's first slab. Both addresses are multiples of
  /// 1024.
  __device__ __forceinline__ void score(float (&scores)[kKeys / 2], ptx::SharedAddress queries,
                                        ptx::SharedAddress keys) const {
    constexpr int kChains = 32 / kKeys;  // Independent products overlap their latency.
    float parts[kChains][kKeys / 8][4] = {};
    queries += q_;
    keys += k_;
    // Takes the i-th 32 bytes of each key.
    const auto multiply = [&](int i, float (&chain)[kKeys / 8][4]) {
      uint32_t a[2 / kSize][4];
#pragma unroll
      for (int j = 0; j < 2 / kSize; ++j) {
        const int step = 2 / kSize * i + j;
        ptx::ldmatrix_x4(a[j], (queries ^ step % 4 * 32) + step / 4 * kQSlabBytes);
      }
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        uint32_t b[4];
        ptx::ldmatrix_x4(b, (keys ^ i % 4 * 32) + i / 4 * kSlabBytes + 16 * n * kSlabRowBytes);
#pragma unroll
        for (int j : {0, 2, 1, 3}) {
          float (&sums)[4] = chain[2 * n + j / 2];
          if constexpr (kNarrow) {
            const uint2 pairs = E4M3::widen(b[j]);
            ptx::mma_m16n8k16<T>(sums, a[j % 2], pairs.x, pairs.y);
          } else if (j % 2 == 0) {
            ptx::mma_m16n8k16<T>(sums, a[0], b[j], b[j + 1]);
          }
        }
      }
    };
#pragma unroll
    for (int i = 0; i < kOwnSteps; ++i) multiply(i, parts[i % kChains]);
    if constexpr (Shape::kD == kMlaKeySize) {
      // Each warp may take a step of the columns that no value has.
      const int step = kColWarps * kOwnSteps + col_warp();
      if (step < Shape::kD * kSize / 32) multiply(step - col_warp() * kOwnSteps, parts[0]);
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = parts[0][i / 4][i % 4];
      if constexpr (kChains == 2) scores[i] += parts[1][i / 4][i % 4];
    }
    if constexpr (kColWarps > 1) add_others(scores);
  }

  __device__ __forceinline__ void add_values(Sums& all, const float (&weights)[kKeys / 2],
                                             ptx::SharedAddress keys) const {
    auto* sums = reinterpret_cast<float (*)[4]>(all);
    keys += v_;
#pragma unroll
    for (int n = 0; n < kKeys / 16; ++n) {
      uint32_t a[4];
      round_weights<T>(a, weights, n);
#pragma unroll
      for (int i = 0; i < kCols * kSize / 32; ++i) {
        uint32_t b[4];
        ptx::ldmatrix_x4_transposed(
            b, (keys ^ i % 4 * 32) + i / 4 * kSlabBytes + 16 * n * kSlabRowBytes);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          if constexpr (kNarrow) {
            const uint2 early = E4M3::widen(__byte_perm(b[2 * j], 0, 0x3120));
            const uint2 late = E4M3::widen(__byte_perm(b[2 * j + 1], 0, 0x3120));
            ptx::mma_m16n8k16<T>(sums[4 * i + 2 * j], a, early.x, late.x);
            ptx::mma_m16n8k16<T>(sums[4 * i + 2 * j + 1], a, early.y, late.y);
          } else {
            ptx::mma_m16n8k16<T>(sums[2 * i + j], a, b[2 * j], b[2 * j + 1]);
          }
        }
      }
    }
  }

  /// Where a warp's sum lies in shared memory. Rows are permuted against bank conflicts.
  __device__ static int sum_offset(unsigned row, unsigned col) {
    return 4 * (row * kCols + (col ^ (row % 2 * 16 + row % 4 / 2 * 8)));
  }

  /// Writes the sums of the lane's row r.
  __device__ __forceinline__ static void put(const Sums& all, ptx::SharedAddress first, int r) {
    const ptx::SharedAddress own =
        first + sum_offset(threadIdx.x % 32 / 4 + 8 * r, threadIdx.x % 4 * (kNarrow ? 4 : 2));
#pragma unroll
    for (int col = 0; col < kCols; col += 16) {
      const float* sums = &all[col / 2 + 2 * r];
      const auto at = [&](int offset) { return (own ^ (col % 32 + offset) * 4) + col / 32 * 128; };
      if constexpr (kNarrow) {
        ptx::shared_at<float4>(at(0)) = {sums[0], sums[4], sums[1], sums[5]};
      } else {
        ptx::shared_at<float2>(at(0)) = {sums[0], sums[1]};
        ptx::shared_at<float2>(at(8)) = {sums[4], sums[5]};
      }
    }
  }

 private:
  __device__ int col_warp() const { return (warp_ >> key_shift_) % kColWarps; }

  // Each warp that has the same rows and keys gets the same bits.
  __device__ __forceinline__ void add_others(float (&scores)[kKeys / 2]) const {
    const int first = warp_ - (col_warp() << key_shift_);
    const auto place = [&](int warp, int i) -> Four<float>& {
      return ptx::shared_at<Four<float>>(trades_ +
                                         16 * ((warp * kKeys / 8 + i) * 32 + threadIdx.x % 32));
    };
    auto* fours = reinterpret_cast<Four<float>*>(scores);
    ptx::named_barrier(kFirstBarrier + first, 32 * kColWarps);
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) place(warp_, i) = fours[i];
    ptx::named_barrier(kFirstBarrier + first, 32 * kColWarps);
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      fours[i] = place(first, i);
#pragma unroll
      for (int other = 1; other < kColWarps; ++other)
        fours[i] = add(fours[i], place(first + (other << key_shift_), i));
    }
  }

  static constexpr int kFirstBarrier = 4;  // Kernels have those before it.

  int warp_;
  int key_shift_;
  ptx::SharedAddress trades_;

  // The lane's rows for ldmatrix.
  int q_;
  int k_;
  int v_;
};

}  // namespace nybble::attn
