#pragma once

#include "formats/decode.cuh"

namespace nybble::gemm {

/// Makes the A operands for a warp's tiles of a packed weight, with their scales applied.
template <class Decoder, int kBits, int kWarpTiles, bool kSmallGroups>
class DecodedOperands {
  using Codes = LaneCodes<kBits>;
  static constexpr int kCodeBytes = block_code_bytes(kBits);

 public:
  static constexpr float kFactor = Decoder::kFactor;

  /// The offsets are those of a patch's first tile, within a chunk's data.
  __device__ DecodedOperands(const Layout& layout, int codes_offset, int params_offset, int warp,
                             unsigned lane)
      : layout_(layout), param_bytes_(ptx::warp_uniform(layout_.param_bytes())) {
    const int row = lane / kPairLanes * 2;
    const int params = params_offset + warp * kWarpTiles * param_bytes_;
    first_codes_ = ptx::pinned(codes_offset + warp * kWarpTiles * kCodeBytes + 16 * lane);
    first_scales_ = ptx::pinned(params + Layout::scale_offset(0, row));
    first_zeros_ = ptx::pinned(params + Layout::zero_offset(layout_.block_groups, 0, row));
  }

  /// Starts to read a chunk. It may come as soon as the last one's operands are made.
  __device__ __forceinline__ void open(ptx::SharedAddress data) {
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) {
      codes_[tile].load(data + first_codes_ + tile * kCodeBytes);
      read_params(data, tile, 0);
    }
  }

  /// Spans come in order.
  __device__ __forceinline__ void make(uint32_t (&a)[2][4], ptx::SharedAddress data, int tile,
                                       int span) {
    if (span == 0 || kSmallGroups) decoders_[tile] = {zeros_[tile], scales_[tile]};
    if (span + 1 < kChunkSpans && kSmallGroups) read_params(data, tile, span + 1);
    codes_[tile].decode(a[0], 2 * span, decoders_[tile]);
    codes_[tile].decode(a[1], 2 * span + 1, decoders_[tile]);
  }

 private:
  __device__ void read_params(ptx::SharedAddress data, int tile, int span) {
    const int rows_before = span * layout_.block_groups / kChunkSpans * kTileRows;
    const ptx::SharedAddress params = data + tile * param_bytes_;
    zeros_[tile] = Codes::zeros(layout_.has_zeros, params + first_zeros_ + rows_before);
    scales_[tile] = ptx::shared_at<uint32_t>(params + first_scales_ + rows_before * kScaleBytes);
  }

  const Layout& layout_;
  int param_bytes_;

  // This lane's first ones, within a chunk's data.
  int first_codes_;
  int first_scales_;
  int first_zeros_;

  Codes codes_[kWarpTiles];
  uint32_t zeros_[kWarpTiles];
  uint32_t scales_[kWarpTiles];
  Decoder decoders_[kWarpTiles];
};

}  // namespace nybble::gemm
