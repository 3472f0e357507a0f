// Lets the decode kernel's multiplying warps apply `rms_norm` to a few tokens, in place of a copy
// of x. They write all of the block's chunks at once, and the ring's barriers go unused.
#pragma once

#include "device/ring.cuh"
#include "device/warp.cuh"
#include "gemm/decode_block.cuh"
#include "layers/norm.h"
#include "ptx/sync.cuh"

namespace nybble::gemm {

template <class T>
__device__ __forceinline__ void fill_with_normed_x(const DecodeBlock& block) {
  using Eight = layers::Vector<T, 8>;
  constexpr int kThreads = 32 * kTeamedWarps;
  constexpr int kHeld = kMaxNormedValues / 8 / kThreads;
  const DecodePlan& plan = block.plan;
  const Activations& x = block.problem.x;
  const int threads = kThreads >> plan.log2_tokens;  // For each token.
  const int token =
      min(static_cast<int>(threadIdx.x << plan.log2_tokens) / kThreads, plan.tokens - 1);
  const int first = threadIdx.x & (threads - 1);
  const auto vector = [&](const void* row, int i) {
    return first + i * threads < x.k / 8 ? Eight::at(row, first + i * threads) : Eight{};
  };

  if (64 * threadIdx.x < x.k) ptx::prefetch_l2(static_cast<const T*>(x.norm) + 64 * threadIdx.x);
  ptx::wait_for_previous_kernel();
  Eight values[kHeld];
  Eight weights[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) values[i] = vector(x.rows.at(token, 0), i);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) weights[i] = vector(x.norm, i);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) squares += values[i].squares();

  auto& by_warp = ptx::shared_at<float[kTeamedWarps]>(block.shared + plan.x.barriers);
  by_warp[threadIdx.x / 32] = warp_reduce(squares, Plus{});
  ptx::named_barrier(1, kThreads);
  ptx::mbarrier_arrive_once(block.started(), threadIdx.x < 32);
  squares = 0;
#pragma unroll
  for (int warp = 0; warp < kTeamedWarps; ++warp)
    squares += (warp << plan.log2_tokens) / kTeamedWarps == token ? by_warp[warp] : 0;
  const float factor = layers::inverse_rms(squares, x.k, x.epsilon);

  const int log2_slot_cols = __ffs(plan.x_chunks * kChunkCols) - 1;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const unsigned col = 8 * (first + i * threads) - block.chunks.first * kChunkCols;
    if (col >= block.chunks.count * kChunkCols) continue;
    const ptx::SharedAddress target = ring_slot(block.shared, plan.x, col >> log2_slot_cols).data +
                                      plan.slabs.offset(token, col & ((1 << log2_slot_cols) - 1));
    // Padding stays 0 even where the factor is not finite.
    const float own = first + i * threads < x.k / 8 ? factor : 0;
    layers::store_normed(&ptx::shared_at<char>(target), 0, values[i], own, weights[i]);
  }
  __syncwarp();
  ptx::named_barrier(1, kThreads);
}

}  // namespace nybble::gemm
