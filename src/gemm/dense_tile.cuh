// A chunk of an unquantized 16-bit weight in shared memory. Tensor copies bring it in boxes of
// kBoxTiles tiles by one slab, with the rows in the order of their sums.
#pragma once

#include "device/slabs.h"
#include "ptx/shared.cuh"

namespace nybble::gemm {

template <int kBoxTiles>
class DenseTile {
 public:
  /// Where a tile's first row is.
  __device__ static int offset(unsigned tile) {
    return tile / kBoxTiles * (kBoxTiles * block_code_bytes(16)) +
           tile % kBoxTiles * kTileRows * kSlabRowBytes;
  }

  // As in a packed weight, the operand's rows g and g + 8 are the tile's rows 2g and 2g + 1.
  __device__ DenseTile() {
    const unsigned lane = threadIdx.x % 32;
    first_ = ptx::pinned(slab_offset(lane % 8 * 2 + lane / 8 % 2, lane / 16 * 16));
  }

  /// The A operand for the chunk's columns `16 * step` and on.
  __device__ void load(uint32_t (&a)[4], ptx::SharedAddress tile, int step) const {
    ptx::ldmatrix_x4(
        a, tile + (first_ ^ step % 4 * 32) + step / 4 * (kBoxTiles * kTileRows * kSlabRowBytes));
  }

 private:
  int first_;
};

}  // namespace nybble::gemm
