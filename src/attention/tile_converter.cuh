// Turns tiles of e4m3 keys or values into what wgmma can take, within their slots. Tiles land at
// the end of a slot, and on a second set of barriers.
#pragma once

#include "device/ring.cuh"
#include "device/slabs.h"
#include "numbers/narrow.h"

namespace nybble::attn {

/// Where in its slot a tile lands.
template <int kKeys, int kCols>
inline constexpr int kLandingOffset =
    (kCols / kSlabCols - ceil_div(kCols, kSlabRowBytes)) * kKeys * kSlabRowBytes;

/// One of kWarps warps, which share out the keys. Each lane arrives on the consumers' barrier.
///
/// For Float16 it widens the tile. For E4M3 it transposes it, since FP8 products take their B only
/// with a row for each column.
template <class T, int kKeys, int kCols, int kWarps>
class TileConverter {
  static constexpr int kSlabBytes = kKeys * kSlabRowBytes;
  static constexpr int kOwnKeys = kKeys / kWarps;
  static constexpr int kLanding = kLandingOffset<kKeys, kCols>;

 public:
  __device__ TileConverter(ptx::SharedAddress shared, const RingLayout& ring,
                           const RingLayout& landings, int warp)
      : landed_(shared, landings),
        to_ring_(ring.barriers - landings.barriers),
        first_key_(warp * kOwnKeys) {}

  __device__ __forceinline__ void convert_next() {
    const RingSlot slot = landed_.take_full();
    if constexpr (sizeof(T) == 1) {
      transpose(slot.data);
    } else {
      constexpr int kWide = kCols == 192 ? 128 : kCols;  // A row's lanes are a power of two.
      const ptx::SharedAddress rows = slot.data + first_key_ * kSlabRowBytes;
      widen<kWide>(rows);
      if constexpr (kWide < kCols) widen<kCols - kWide>(rows + kWide / kSlabCols * kSlabBytes);
    }
    ptx::fence_async_proxy();
    ptx::mbarrier_arrive(slot.full() + to_ring_);
  }

 private:
  // Whole rows are read before they are overwritten. A lane takes eight values at a time.
  template <int kWide>
  __device__ __forceinline__ static void widen(ptx::SharedAddress rows) {
    constexpr int kRowLanes = kWide / 8;
    constexpr int kTurns = 8;
    constexpr int kRows = kTurns * 32 / kRowLanes;
    static_assert(kOwnKeys % kRows == 0);
    const unsigned lane = threadIdx.x % 32;
    const auto offset = [&](int turn, unsigned byte) {
      const int row = turn * (32 / kRowLanes);
      return row / 8 * kSwizzleBytes + byte / kSlabRowBytes * kSlabBytes +
             (slab_offset(lane / kRowLanes, byte % kSlabRowBytes) ^ slab_offset(row % 8, 0));
    };
#pragma unroll 1
    for (int row = 0; row < kOwnKeys; row += kRows, rows += kRows * kSlabRowBytes) {
      uint2 eights[kTurns];
#pragma unroll
      for (int i = 0; i < kTurns; ++i)
        eights[i] = ptx::shared_at<uint2>(rows + kLandingOffset<kKeys, kWide> +
                                          offset(i, lane % kRowLanes * 8));
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kTurns; ++i)
        ptx::shared_at<uint4>(rows + offset(i, lane % kRowLanes * 16)) = E4M3::widen(eights[i]);
    }
  }

  // Into `ptx::cores`, 32 keys by 16 columns at a time. Each 16 keys end up in the order in which
  // lanes hold their weights: 0, 1, 8, 9, 2, 3, 10, 11 and so on. Half the lanes store their odd
  // column first, which avoids bank conflicts.
  __device__ __forceinline__ void transpose(ptx::SharedAddress tile) const {
    static_assert(kCols == kSlabRowBytes && kOwnKeys % 32 == 0);
    constexpr int kTurns = 4;
    const unsigned lane = threadIdx.x % 32;
    const unsigned first = lane < 16 ? 0x6420 : 0x7531;
    const unsigned col = lane % 8 * 2 + (lane / 4 + lane / 8) % 2;
#pragma unroll 1
    for (int key = first_key_; key < first_key_ + kOwnKeys; key += 32) {
      const ptx::SharedAddress source = tile + kLanding + slab_offset(key + lane, 0);
      const ptx::SharedAddress target =
          tile + (col / 8 * kKeys + key + lane / 16 * 16) * 8 + col % 8 * 16;
#pragma unroll
      for (int byte = 0; byte < kCols; byte += 16 * kTurns) {
        uint32_t pairs[kTurns][4];
#pragma unroll
        for (int i = 0; i < kTurns; ++i)
          ptx::ldmatrix_x4_transposed(pairs[i], source ^ (byte + 16 * i));
#pragma unroll
        for (int i = 0; i < kTurns; ++i) {
          uint32_t fours[4];
#pragma unroll
          for (int j = 0; j < 4; ++j)
            fours[j] =
                __byte_perm(pairs[i][j / 2 * 2], pairs[i][j / 2 * 2 + 1], first ^ j % 2 * 0x1111);
          ptx::stmatrix_x4(target + (byte + 16 * i) * kKeys, fours);
        }
      }
    }
  }

  RingCursor landed_;
  int to_ring_;
  int first_key_;
};

}  // namespace nybble::attn
