// One warp's product of a block of weights (16 rows by a chunk) with a chunk of 16-bit x, on
// mma.sync.
#pragma once

#include "formats/decode.cuh"
#include "gemm/byte_product.cuh"
#include "gemm/dense_tile.cuh"
#include "gemm/held_x.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"
#include "runtime/dispatch.h"

namespace nybble::gemm {

/// What the products with 16-bit x share.
template <class T, int kTokenTiles>
class HalfProduct : public HeldX<float, kChunkSlabs, kTokenTiles> {
  using Held = HeldX<float, kChunkSlabs, kTokenTiles>;

 public:
  using Number = T;
  static constexpr bool kHasParams = true;
  using Held::Held;

  /// Adds the product with the weights' columns `16 * step` and on.
  __device__ void multiply(typename Held::Sums& sums, const uint32_t (&a)[4], int step) const {
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      const uint32_t* b = this->operand(i, step);
      ptx::mma_m16n8k16<T>(sums[i], a, b[0], b[1]);
    }
  }
};

/// For an unquantized weight.
template <class T, int kTokenTiles>
class DenseProduct : public HalfProduct<T, kTokenTiles> {
 public:
  using typename HalfProduct<T, kTokenTiles>::Sums;
  static constexpr int kBits = 16;
  static constexpr int kCodeBytes = block_code_bytes(kBits);
  static constexpr float kEvenFactor = 1;
  static constexpr float kOddFactor = 1;

  __device__ DenseProduct(const Slabs& slabs, int chunk, const WeightOperand& /*weight*/)
      : HalfProduct<T, kTokenTiles>(slabs, chunk) {}

  __device__ void accumulate(Sums& sums, ptx::SharedAddress values,
                             ptx::SharedAddress /*params*/) const {
#pragma unroll
    for (int step = 0; step < 2 * kChunkSpans; ++step) {
      uint32_t a[4];
      tile_.load(a, values, step);
      this->multiply(sums, a, step);
    }
  }

 private:
  DenseTile<1> tile_;
};

/// For a packed one.
template <class T, int kBits_, int kGroups, int kTokenTiles_>
class BlockProduct : public HalfProduct<T, kTokenTiles_> {
  using Decoder = PairDecoder<T, kBits_>;

 public:
  using typename HalfProduct<T, kTokenTiles_>::Sums;
  static constexpr int kBits = kBits_;
  static constexpr int kCodeBytes = block_code_bytes(kBits);
  static constexpr float kEvenFactor = Decoder::kEvenFactor;
  static constexpr float kOddFactor = Decoder::kOddFactor;

  __device__ BlockProduct(const Slabs& slabs, int chunk, const WeightOperand& weight)
      : HalfProduct<T, kTokenTiles_>(slabs, chunk),
        code_offset_(ptx::pinned(threadIdx.x % 32 * 16)),
        row_(ptx::pinned(threadIdx.x % 32 / kPairLanes * 2)),
        has_zeros_(weight.layout.has_zeros) {}

  __device__ void accumulate(Sums& sums, ptx::SharedAddress codes,
                             ptx::SharedAddress params) const {
    LaneCodes<kBits> lane_codes;
    lane_codes.load(codes + code_offset_);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const ptx::SharedAddress zeros = params + Layout::zero_offset(kGroups, group, row_);
      const Decoder decoder(LaneCodes<kBits>::zeros(has_zeros_, zeros));
      Sums unscaled = {};
      constexpr int kSteps = 2 * kChunkSpans / kGroups;
#pragma unroll
      for (int step = group * kSteps; step < (group + 1) * kSteps; ++step) {
        uint32_t a[4];
        lane_codes.decode(a, step, decoder);
        this->multiply(unscaled, a, step);
      }
      add_scaled(sums, unscaled,
                 ptx::shared_at<uint32_t>(params + Layout::scale_offset(group, row_)));
    }
  }

 private:
  __device__ static void add_scaled(Sums& sums, const Sums& unscaled, uint32_t scales) {
    const float even_scale = T{static_cast<uint16_t>(scales)}.value();
    const float odd_scale = T{static_cast<uint16_t>(scales >> 16)}.value();
#pragma unroll
    for (int i = 0; i < kTokenTiles_; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        sums[i][j] += even_scale * unscaled[i][j];
        sums[i][2 + j] += odd_scale * Decoder::odd_sum(unscaled[i][j], unscaled[i][2 + j]);
      }
    }
  }

  int code_offset_;
  int row_;
  bool has_zeros_;
};

/// Calls `function.operator()<Product>()` with the product for a packed weight and so many
/// tokens.
template <class T, class Function>
void dispatch_product(const Layout& layout, int tokens, const Function& function) {
  dispatch<1, 2>(ceil_div(tokens, kMmaTokens), [&](auto token_tiles) {
    constexpr int kTokenTiles = decltype(token_tiles)::value;
    if constexpr (std::is_same_v<T, AnyFormat>) {
      dispatch_byte_product<kTokenTiles>(layout, function);
    } else {
      dispatch<4, 8>(layout.bits, [&](auto bits) {
        dispatch<1, 2, 4>(layout.block_groups, [&](auto groups) {
          function.template operator()<
              BlockProduct<T, decltype(bits)::value, decltype(groups)::value, kTokenTiles>>();
        });
      });
    }
  });
}

}  // namespace nybble::gemm
