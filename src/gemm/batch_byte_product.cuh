// A warp's products in the batch kernel, with 8-bit activations.
#pragma once

#include "gemm/batch_block.cuh"
#include "gemm/pair_scales.cuh"
#include "ptx/wgmma.cuh"

namespace nybble::gemm {

/// A warpgroup's A operands in a slot, for a weight in cores.
template <class Shape>
class CoreOperands {
  static constexpr int kHalfBytes = block_code_bytes(Shape::kBits) / 2;
  static constexpr int kStride = Shape::kWarpTiles * kHalfBytes;

 public:
  __device__ CoreOperands(int warp, unsigned lane)
      : first_(Shape::kCodesOffset + warp / 4 * 8 * kStride),
        places_(first_ + (warp % 4 * 2 + lane % 2) * kStride +
                core_offset(Shape::kBits, lane / 4 * 2, kSparseKept + lane / 2 % 2 * 4)) {}

  /// For `Shape::Sums[part]`, and the stored bytes `32 * step` and on.
  __device__ uint64_t at(RingSlot slot, int part, int step) const {
    return ptx::cores(slot.data + first_, kStride) +
           (part * kHalfBytes + 2 * step * kCoreBytes) / 16;
  }

  __device__ uint32_t places(RingSlot slot, int part, int step) const {
    return ptx::shared_at<uint32_t>(slot.data + places_ + part * kHalfBytes + 8 * step);
  }

 private:
  int first_;
  int places_;
};

/// For int8 weights, whose sums stay in the tensor cores' registers.
template <class Shape>
__device__ __forceinline__ void multiply_integers(const BatchBlock<Shape>& block, int warp,
                                                  typename Shape::Sums& sums, RingCursor& ring,
                                                  int chunks, const Turns<Shape::kCrews>& turns) {
  constexpr int kParts = Shape::kWarpTiles;
  const CoreOperands<Shape> a(warp, block.lane);
  uint32_t places[2][kParts];
  RingSlot previous;
  turns.wait();
#pragma unroll
  for (auto& part_sums : sums) ptx::wgmma_hold(part_sums);
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const RingSlot slot = ring.take_full();
    const uint64_t x = ptx::swizzled_rows(slot.data);
#pragma unroll
    for (int step = 0; step < (Shape::kScheme == Scheme::kSparse ? 2 : 1); ++step) {
      if constexpr (Shape::kScheme == Scheme::kSparse) {
#pragma unroll
        for (int part = 0; part < kParts; ++part) places[step][part] = a.places(slot, part, step);
        ptx::wgmma_hold(places[step]);
        ptx::wgmma_fence();
#pragma unroll
        for (int part = 0; part < kParts; ++part)
          ptx::wgmma_sparse(sums[part], a.at(slot, part, step), x + 4 * step, places[step][part]);
      } else {
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kChunkSpans * kParts; ++i)
          ptx::wgmma<Int8>(sums[i % kParts], a.at(slot, i % kParts, i / kParts),
                           x + 2 * (i / kParts));
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (step == 0) block.release(previous, chunk > 0);
    }
    previous = slot;
  }
  turns.pass();
  ptx::wgmma_wait<0>();
  block.release(previous);
#pragma unroll
  for (auto& part_sums : sums) ptx::wgmma_hold(part_sums);
}

/// Starts to multiply `kSpans` spans from `first` on, into fresh sums. `x` is their tokens' first
/// row.
template <class T, int kSpans, class Sum, int kCount, class OperandFor>
__device__ __forceinline__ void start_spans(Sum (&fresh)[kCount], const OperandFor& a,
                                            ptx::SharedAddress x, int first) {
  const uint64_t b = ptx::swizzled_rows(x) + 2 * first;
  ptx::wgmma_fence();
  ptx::wgmma<T, 0>(fresh, a(first), b);
#pragma unroll
  for (int i = 1; i < kSpans; ++i) ptx::wgmma<T>(fresh, a(first + i), b + 2 * i);
  ptx::wgmma_commit();
}

/// For e4m3. Its tensor cores keep about 14 bits, so each chunk's sums move on into real fp32.
template <class Shape>
__device__ __forceinline__ void multiply_e4m3(const BatchBlock<Shape>& block, int warp,
                                              typename Shape::Sums& sums, RingCursor& ring,
                                              int chunks) {
  const CoreOperands<Shape> a(warp, block.lane);
  float fresh[Shape::kTokens / 2];
  RingSlot next = ring.take_full();
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const RingSlot slot = next;
#pragma unroll
    for (int part = 0; part < Shape::kWarpTiles; ++part) {
      const bool is_last = part == Shape::kWarpTiles - 1;
      start_spans<E4M3, kChunkSpans>(
          fresh, [&](int span) { return a.at(slot, part, span); }, slot.data, 0);
      if (is_last && chunk + 1 < chunks) next = ring.take_full();
      ptx::wgmma_wait<0>();
      ptx::wgmma_hold(fresh);
      if (is_last) block.release(slot);
#pragma unroll
      for (int i = 0; i < Shape::kTokens / 2; ++i) sums[part][i] += fresh[i];
    }
  }
}

/// For w4a8. The integer sums of each group, of `kSpans` spans, are scaled into fp32.
template <int kSpans, class Shape>
__device__ __forceinline__ void multiply_nibbles(const BatchBlock<Shape>& block, int warp,
                                                 typename Shape::Sums& sums, RingCursor& ring,
                                                 int chunks) {
  static_assert(Shape::kWarpTiles == 1);
  using Scales = PairScales<Shape::kSmallGroups>;
  using Operands = uint32_t[kChunkSpans][4];
  const Scales scales(block.problem.weight);
  const int params =
      ptx::warp_uniform(Shape::kParamsOffset + warp * block.problem.weight.layout.param_bytes());
  const int first_codes =
      ptx::pinned(Shape::kCodesOffset + warp * block_code_bytes(4) + 16 * ptx::fresh_lane());
  RingSlot next = ring.take_full();
  const auto decode = [&](Operands& a) {
    LaneCodes<4> codes;
    codes.load(next.data + first_codes);
    scales.decode(a, codes, next.data + params);
#pragma unroll
    for (auto& operand : a) ptx::wgmma_hold(operand);
  };

  // While the tensor cores work on one chunk, the next is decoded. After the last, that is in vain.
  const auto step = [&](const Operands& a, Operands& next_a) {
    const RingSlot slot = next;
    --chunks;
#pragma unroll
    for (int span = 0; span < kChunkSpans; span += kSpans) {
      const bool is_last = span + kSpans == kChunkSpans;
      int fresh[Shape::kTokens / 2];
      start_spans<Int8, kSpans>(fresh, [&](int i) -> auto& { return a[i]; }, slot.data, span);
      const float2 pair = scales.read(slot.data + params, span);
      if (is_last && chunks > 0) next = ring.take_full();
      if (is_last) decode(next_a);
      ptx::wgmma_wait<0>();
      ptx::wgmma_hold(fresh);
      if (is_last) block.release(slot);
      Scales::add(sums[0], fresh, pair);
    }
  };
  Operands a[2];
  decode(a[0]);
#pragma unroll 1
  while (chunks > 0) {
    step(a[0], a[1]);
    if (chunks == 0) break;
    step(a[1], a[0]);
  }
}

template <class Shape>
__device__ __forceinline__ void multiply_bytes(const BatchBlock<Shape>& block, int warp,
                                               typename Shape::Sums& sums, RingCursor& ring,
                                               int chunks, const Turns<Shape::kCrews>& turns) {
  if constexpr (sums_integers(Shape::kScheme)) {
    multiply_integers(block, warp, sums, ring, chunks, turns);
  } else if constexpr (Shape::kScheme == Scheme::kFp8) {
    multiply_e4m3(block, warp, sums, ring, chunks);
  } else if constexpr (Shape::kSmallGroups) {
    block.problem.weight.layout.block_groups == 2
        ? multiply_nibbles<kChunkSpans / 2>(block, warp, sums, ring, chunks)
        : multiply_nibbles<1>(block, warp, sums, ring, chunks);
  } else {
    multiply_nibbles<kChunkSpans>(block, warp, sums, ring, chunks);
  }
}

}  // namespace nybble::gemm
