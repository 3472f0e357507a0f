// One warp's product of two blocks of weights with a chunk of many tokens, on mma.sync.
#pragma once

#include "gemm/decoded_operands.cuh"
#include "gemm/portable_plan.h"

namespace nybble::gemm {

/// For 16-bit x. It holds the weights in registers, where those of block_product.cuh hold x.
template <class T, int kBits>
class WideProduct {
  using Decoder = ScalingDecoder<T, kBits>;

 public:
  using Number = T;
  using Sum = float;
  static constexpr int kSlabs = kChunkSlabs;
  static constexpr int kTiles = PortablePlan::kWideWarpTiles;
  static constexpr int kTokenTiles = PortablePlan::kWideTokenTiles;
  static constexpr float kEvenFactor = Decoder::kFactor;
  static constexpr float kOddFactor = Decoder::kFactor;
  using Sums = float[kTokenTiles][4];  ///< As in HeldX.

  __device__ WideProduct(const PortablePlan& plan, const WeightOperand& weight, int warp)
      : operands_(weight.layout, plan.codes_offset, plan.params_offset, warp, threadIdx.x % 32),
        x_(ptx::pinned(slab_offset(threadIdx.x % 8, threadIdx.x % 32 / 8 * 16))) {}

  __device__ __forceinline__ void accumulate(Sums (&sums)[kTiles], ptx::SharedAddress stage) {
    operands_.open(stage);
#pragma unroll
    for (int span = 0; span < kChunkSpans; ++span) {
      uint32_t a[kTiles][2][4];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) operands_.make(a[tile], stage, tile, span);
      const ptx::SharedAddress x = stage + (x_ ^ span % 2 * 64);
      uint32_t b[kTokenTiles][4];
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i)
        ptx::ldmatrix_x4(b[i], x + (span / 2 * kTokenTiles + i) * kMmaTokens * kSlabRowBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < kTiles * kTokenTiles; ++i) {
          const uint32_t* tokens = b[i / kTiles] + 2 * half;
          ptx::mma_m16n8k16<T>(sums[i % kTiles][i / kTiles], a[i % kTiles][half], tokens[0],
                               tokens[1]);
        }
      }
    }
  }

 private:
  DecodedOperands<Decoder, kBits, kTiles, true> operands_;
  int x_;  // The lane's row for ldmatrix.
};

/// For 8-bit x, which fits in registers. `Product` is one of byte_product.cuh.
template <class Product>
class WideByteProduct : public Product {
 public:
  static constexpr int kTiles = PortablePlan::kWideWarpTiles;

  __device__ WideByteProduct(const PortablePlan& plan, const WeightOperand& weight, int warp)
      : Product(plan.slabs, 0, weight),
        param_bytes_(weight.layout.param_bytes()),
        codes_(plan.codes_offset + warp * kTiles * Product::kCodeBytes),
        params_(plan.params_offset + warp * kTiles * param_bytes_) {}

  __device__ __forceinline__ void accumulate(typename Product::Sums (&sums)[kTiles],
                                             ptx::SharedAddress stage) {
    this->load_x(stage);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      Product::accumulate(sums[tile], stage + codes_ + tile * Product::kCodeBytes,
                          stage + params_ + tile * param_bytes_);
    }
  }

 private:
  int param_bytes_;

  // The warp's first, within a stage.
  int codes_;
  int params_;
};

}  // namespace nybble::gemm
