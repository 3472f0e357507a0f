// As block_product.cuh, for 8-bit x.
#pragma once

#include "formats/decode.cuh"
#include "gemm/held_x.cuh"
#include "gemm/pair_scales.cuh"
#include "ptx/mma.cuh"
#include "runtime/dispatch.h"

namespace nybble::gemm {

template <Scheme kScheme, int kTokenTiles>
class ByteProductBase : public HeldX<SumOf<kScheme>, 1, kTokenTiles> {
 public:
  using Number = AnyFormat;
  static constexpr bool kHasParams = !is_in_cores(kScheme);
  static constexpr int kBits = stored_bits(kScheme);
  static constexpr int kCodeBytes = block_code_bytes(kBits);

  using HeldX<SumOf<kScheme>, 1, kTokenTiles>::HeldX;
};

/// For a weight in cores. e4m3 is multiplied in fp16, which every GPU has, and which sums in fp32.
template <Scheme kScheme, int kTokenTiles>
class CoreProduct : public ByteProductBase<kScheme, kTokenTiles> {
  using Base = ByteProductBase<kScheme, kTokenTiles>;

 public:
  using Base::kBits;
  using typename Base::Sums;

  __device__ CoreProduct(const Slabs& slabs, int chunk, const WeightOperand& /*weight*/)
      : Base(slabs, chunk) {
    const unsigned lane = threadIdx.x % 32;
    first_ =
        ptx::pinned(core_offset(kBits, lane % 8 * 2 + lane / 8 % 2, lane / 16 * kCoreRowBytes));
    places_ =
        ptx::pinned(core_offset(kBits, lane / 4 * 2 + lane % 2, kSparseKept + lane / 2 % 2 * 4));
  }

  __device__ void accumulate(Sums& sums, ptx::SharedAddress codes,
                             ptx::SharedAddress /*params*/) const {
#pragma unroll
    for (int step = 0; step < (kScheme == Scheme::kSparse ? 2 : kChunkSpans); ++step) {
      uint32_t a[4];
      ptx::ldmatrix_x4(a, codes + first_ + 2 * step * kCoreBytes);
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i) {
        if constexpr (kScheme == Scheme::kSparse) {
          const uint32_t* b = this->operand(i, 2 * step);
          ptx::mma_sparse_m16n8k64(sums[i], a, {b[0], b[1], b[2], b[3]},
                                   ptx::shared_at<uint32_t>(codes + places_ + 8 * step));
        } else {
          multiply(sums[i], a, this->operand(i, step));
        }
      }
    }
  }

 private:
  __device__ static void multiply(int (&sums)[4], const uint32_t (&a)[4], const uint32_t* b) {
    ptx::mma_m16n8k32(sums, a, b[0], b[1]);
  }

  // Both operands get their columns in the same new order.
  __device__ static void multiply(float (&sums)[4], const uint32_t (&a)[4], const uint32_t* b) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 even = E4M3::widen(a[2 * half]);
      const uint2 odd = E4M3::widen(a[2 * half + 1]);
      const uint2 x = E4M3::widen(b[half]);
      ptx::mma_m16n8k16<Float16>(sums, {even.x, odd.x, even.y, odd.y}, x.x, x.y);
    }
  }

  // Within a block.
  int first_;
  int places_;
};

/// For w4a8. With kSmallGroups, each span is scaled by itself.
template <bool kSmallGroups, int kTokenTiles>
class NibbleProduct : public ByteProductBase<Scheme::kW4A8, kTokenTiles> {
  using Base = ByteProductBase<Scheme::kW4A8, kTokenTiles>;
  using Scales = PairScales<kSmallGroups>;
  static constexpr int kSpans = kSmallGroups ? 1 : kChunkSpans;  // That are summed as integers.

 public:
  using typename Base::Sums;

  __device__ NibbleProduct(const Slabs& slabs, int chunk, const WeightOperand& weight)
      : Base(slabs, chunk), scales_(weight), code_offset_(ptx::pinned(threadIdx.x % 32 * 16)) {}

  __device__ void accumulate(Sums& sums, ptx::SharedAddress codes,
                             ptx::SharedAddress params) const {
    LaneCodes<4> lane_codes;
    lane_codes.load(codes + code_offset_);
    uint32_t a[kChunkSpans][4];
    scales_.decode(a, lane_codes, params);
#pragma unroll
    for (int first = 0; first < kChunkSpans; first += kSpans) {
      const float2 scales = scales_.read(params, first);
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i) {
        int unscaled[4] = {};
#pragma unroll
        for (int span = first; span < first + kSpans; ++span)
          ptx::mma_m16n8k32(unscaled, a[span], this->operand(i, span)[0],
                            this->operand(i, span)[1]);
        Scales::add(sums[i], unscaled, scales);
      }
    }
  }

 private:
  Scales scales_;
  int code_offset_;
};

/// As `dispatch_product`.
template <int kTokenTiles, class Function>
void dispatch_byte_product(const Layout& layout, const Function& function) {
  dispatch_byte_scheme(layout.scheme, [&]<Scheme kScheme>() {
    if constexpr (is_in_cores(kScheme)) {
      function.template operator()<CoreProduct<kScheme, kTokenTiles>>();
    } else if (layout.block_groups > 1) {
      function.template operator()<NibbleProduct<true, kTokenTiles>>();
    } else {
      function.template operator()<NibbleProduct<false, kTokenTiles>>();
    }
  });
}

}  // namespace nybble::gemm
