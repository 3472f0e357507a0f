// A warp's products in the batch kernel.
#pragma once

#include "device/ring.cuh"
#include "gemm/batch_block.cuh"
#include "gemm/decoded_operands.cuh"
#include "gemm/dense_tile.cuh"
#include "ptx/wgmma.cuh"

namespace nybble::gemm {

template <class Shape>
using BatchDecoder =
    std::conditional_t<Shape::kDecoding == Decoding::kSymmetric, SymmetricDecoder<Shape::kBits>,
                       ScalingDecoder<typename Shape::Number, Shape::kBits>>;

template <class Shape>
struct PackedOperands
    : DecodedOperands<BatchDecoder<Shape>, Shape::kBits, Shape::kWarpTiles, Shape::kSmallGroups> {
  __device__ PackedOperands(const BatchBlock<Shape>& block, int warp)
      : PackedOperands::DecodedOperands(block.problem.weight.layout, Shape::kCodesOffset,
                                        Shape::kParamsOffset, warp, block.lane) {}
};

/// As DecodedOperands, for an unquantized weight.
template <class Shape>
class DenseOperands {
  using Tile = DenseTile<Shape::kBoxTiles>;

 public:
  static constexpr float kFactor = 1;

  __device__ DenseOperands(const BatchBlock<Shape>& /*block*/, int warp)
      : first_(ptx::warp_uniform(Shape::kCodesOffset + Tile::offset(warp * Shape::kWarpTiles))) {}

  __device__ void open(ptx::SharedAddress /*data*/) const {}

  __device__ __forceinline__ void make(uint32_t (&a)[2][4], ptx::SharedAddress data, int tile,
                                       int span) {
    tile_.load(a[0], data + first_ + Tile::offset(tile), 2 * span);
    tile_.load(a[1], data + first_ + Tile::offset(tile), 2 * span + 1);
  }

 private:
  Tile tile_;
  int first_;
};

template <class Shape>
using BatchOperands =
    std::conditional_t<Shape::kDense, DenseOperands<Shape>, PackedOperands<Shape>>;

/// Multiplies chunks as they arrive. While the tensor cores work on one span, it prepares the next.
template <class Shape>
__device__ __forceinline__ void multiply(const BatchBlock<Shape>& block, int warp,
                                         typename Shape::Sums& sums, RingCursor& ring, int chunks) {
  constexpr int kWarpTiles = Shape::kWarpTiles;
  BatchOperands<Shape> operands(block, warp);
  uint32_t a[2][kWarpTiles][2][4];  // Two spans, of two steps each.
  RingSlot previous;
  RingSlot next = ring.take_full();
  operands.open(next.data);
#pragma unroll
  for (auto& tile_sums : sums) ptx::wgmma_hold(tile_sums);
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const RingSlot slot = next;
    const uint64_t x = ptx::swizzled_rows(slot.data);
#pragma unroll
    for (int span = 0; span < kChunkSpans; ++span) {
      auto& steps = a[span % 2];
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile)
        operands.make(steps[tile], slot.data, tile, span);
#pragma unroll
      for (int i = 0; i < 2 * kWarpTiles; ++i) ptx::wgmma_hold(steps[i / 2][i % 2]);
      if (span == kChunkSpans - 1) {
        if (chunk + 1 < chunks) next = ring.take_full();
        operands.open(next.data);
      }
      ptx::wgmma_fence();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int byte = span / 2 * Shape::kSlabBytes + span % 2 * 64 + half * 32;
#pragma unroll
        for (int tile = 0; tile < kWarpTiles; ++tile)
          ptx::wgmma<typename Shape::Number>(sums[tile], steps[tile][half], x + byte / 16);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (span == 0) previous.release(chunk > 0);
    }
    previous = slot;
  }
  ptx::wgmma_wait<0>();
  previous.release();
#pragma unroll
  for (auto& tile_sums : sums) ptx::wgmma_hold(tile_sums);
}

}  // namespace nybble::gemm
