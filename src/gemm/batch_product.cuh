// A warp's products in the batch kernel.
#pragma once

#include "device/ring.cuh"
#include "formats/decode.cuh"
#include "gemm/batch_block.cuh"
#include "gemm/dense_tile.cuh"
#include "ptx/wgmma.cuh"

namespace nybble::gemm {

/// Makes the A operands for a warp's tiles of a packed weight.
template <class Shape>
class DecodedOperands {
  using Decoder =
      std::conditional_t<Shape::kDecoding == Decoding::kSymmetric, SymmetricDecoder<Shape::kBits>,
                         ScalingDecoder<typename Shape::Number, Shape::kBits>>;
  using Codes = LaneCodes<Shape::kBits>;
  static constexpr int kWarpTiles = Shape::kWarpTiles;
  static constexpr int kCodeBytes = block_code_bytes(Shape::kBits);

 public:
  static constexpr float kFactor = Decoder::kFactor;

  __device__ DecodedOperands(const BatchBlock<Shape>& block, int warp)
      : layout_(block.problem.weight.layout),
        param_bytes_(ptx::warp_uniform(layout_.param_bytes())) {
    const int row = block.lane / kPairLanes * 2;
    const int params = Shape::kParamsOffset + warp * kWarpTiles * param_bytes_;
    first_codes_ =
        ptx::pinned(Shape::kCodesOffset + warp * kWarpTiles * kCodeBytes + 16 * block.lane);
    first_scales_ = ptx::pinned(params + Layout::scale_offset(0, row));
    first_zeros_ = ptx::pinned(params + Layout::zero_offset(layout_.block_groups, 0, row));
  }

  /// Starts to read a chunk. It may come as soon as the last one's operands are made.
  __device__ __forceinline__ void open(RingSlot slot) {
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) {
      codes_[tile].load(slot.data + first_codes_ + tile * kCodeBytes);
      read_params(slot, tile, 0);
    }
  }

  /// Spans come in order.
  __device__ __forceinline__ void make(uint32_t (&a)[2][4], RingSlot slot, int tile, int span) {
    if (span == 0 || Shape::kSmallGroups) decoders_[tile] = {zeros_[tile], scales_[tile]};
    if (span + 1 < kChunkSpans && Shape::kSmallGroups) read_params(slot, tile, span + 1);
    codes_[tile].decode(a[0], 2 * span, decoders_[tile]);
    codes_[tile].decode(a[1], 2 * span + 1, decoders_[tile]);
  }

 private:
  __device__ void read_params(RingSlot slot, int tile, int span) {
    const int rows_before = span * layout_.block_groups / kChunkSpans * kTileRows;
    const ptx::SharedAddress params = slot.data + tile * param_bytes_;
    zeros_[tile] = Codes::zeros(layout_.has_zeros, params + first_zeros_ + rows_before);
    scales_[tile] = ptx::shared_at<uint32_t>(params + first_scales_ + rows_before * kScaleBytes);
  }

  const Layout& layout_;
  int param_bytes_;

  // This lane's first ones, within a slot's data.
  int first_codes_;
  int first_scales_;
  int first_zeros_;

  Codes codes_[kWarpTiles];
  uint32_t zeros_[kWarpTiles];
  uint32_t scales_[kWarpTiles];
  Decoder decoders_[kWarpTiles];
};

/// The same for an unquantized weight.
template <class Shape>
class DenseOperands {
  using Tile = DenseTile<Shape::kBoxTiles>;

 public:
  static constexpr float kFactor = 1;

  __device__ DenseOperands(const BatchBlock<Shape>& /*block*/, int warp)
      : first_(ptx::warp_uniform(Shape::kCodesOffset + Tile::offset(warp * Shape::kWarpTiles))) {}

  __device__ void open(RingSlot /*slot*/) const {}

  __device__ __forceinline__ void make(uint32_t (&a)[2][4], RingSlot slot, int tile, int span) {
    tile_.load(a[0], slot.data + first_ + Tile::offset(tile), 2 * span);
    tile_.load(a[1], slot.data + first_ + Tile::offset(tile), 2 * span + 1);
  }

 private:
  Tile tile_;
  int first_;
};

template <class Shape>
using BatchOperands =
    std::conditional_t<Shape::kDense, DenseOperands<Shape>, DecodedOperands<Shape>>;

/// Multiplies chunks as they arrive. While the tensor cores work on one span, it prepares the next.
template <class Shape>
__device__ __forceinline__ void multiply(const BatchBlock<Shape>& block, int warp,
                                         typename Shape::Sums& sums, RingCursor& ring, int chunks) {
  constexpr int kWarpTiles = Shape::kWarpTiles;
  BatchOperands<Shape> operands(block, warp);
  uint32_t a[2][kWarpTiles][2][4];  // Two spans, of two steps each.
  RingSlot previous;
  RingSlot next = ring.take_full();
  operands.open(next);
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
      for (int tile = 0; tile < kWarpTiles; ++tile) operands.make(steps[tile], slot, tile, span);
#pragma unroll
      for (int i = 0; i < 2 * kWarpTiles; ++i) ptx::wgmma_hold(steps[i / 2][i % 2]);
      if (span == kChunkSpans - 1) {
        if (chunk + 1 < chunks) next = ring.take_full();
        operands.open(next);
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
