// GEMM on an unquantized weight with any strides, for sm_80 and newer.
//
//   block   one patch after another: a strip of 32 rows by up to 16 tokens, over all of k
//   warp    the patch over every `warps`-th slab, in a pipeline of its own that never drains
#pragma once

#include "device/vector.cuh"
#include "gemm/params.h"
#include "gemm/strip_product.cuh"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace nybble::gemm {

/// Walks over a block's steps.
struct StripCursor {
  __device__ explicit StripCursor(const Params<StripPlan>& params) : params(params) { locate(); }

  __device__ bool exists() const { return patch < params.plan.patches; }
  __device__ bool ends_patch() const { return step == params.plan.steps - 1; }

  __device__ void advance() {
    stage = stage == StripPlan::kStages - 1 ? 0 : stage + 1;
    if (++step < params.plan.steps) return;
    step = 0;
    patch += gridDim.x;
    locate();
  }

  const Params<StripPlan>& params;
  unsigned patch = blockIdx.x;
  int step = 0;
  int stage = 0;
  Range rows;
  Range tokens;

 private:
  // Blocks that run together share their weights in L2.
  __device__ void locate() {
    const int row = patch / params.plan.token_ranges * StripPlan::kRows;
    const int token = patch % params.plan.token_ranges * StripPlan::kTokens;
    rows = {row, min(StripPlan::kRows, params.problem.weight.n - row)};
    tokens = {token, min(StripPlan::kTokens, static_cast<int>(params.problem.m) - token)};
  }
};

template <class T>
class StripCopier {
 public:
  /// Copies the slab from column `col` on. It sees every step, even those past k.
  __device__ __forceinline__ void copy(const StripCursor& at, ptx::SharedAddress stage, int col) {
    const WeightOperand& weight = at.params.problem.weight;
    const Activations& x = at.params.problem.x;
    const auto weight_row = [&](int i) { return weight.row<T>(at.rows.first + i); };
    const auto x_row = [&](int i) -> const T* { return x.rows.at<T>(at.tokens.first + i, 0); };
    if (at.step == 0) {
      weights_.open(weight_row, at.rows.count);
      x_.open(x_row, at.tokens.count);
    }
    const int cols = x.k - col;
    if (cols <= 0) return;

    const bool is_whole = cols * sizeof(T) >= kSlabRowBytes;
    const auto weight_part = [&](int i) { return weight_row(i) + col * weight.col_stride; };
    if (is_whole && weight.is_direct) {
      weights_.copy(stage, col * sizeof(T));
    } else if (weight.col_stride == 1) {
      copy_values<T, StripPlan::kRows, false>(stage, weight_part, at.rows.count, cols, 1);
    } else {
      copy_values<T, StripPlan::kRows, true>(stage, weight_part, at.rows.count, cols,
                                             weight.col_stride);
    }
    if (is_whole && x.is_direct) return x_.copy(stage + kStripXOffset, col * sizeof(T));
    copy_values<T, StripPlan::kTokens, false>(
        stage + kStripXOffset, [&](int i) { return x_row(i) + col; }, at.tokens.count, cols, 1);
  }

 private:
  PieceCopier<StripPlan::kRows> weights_;
  PieceCopier<StripPlan::kTokens> x_;
};

/// Asks L2 for a warp's first slabs of the weight, while the previous kernel runs.
template <class T>
__device__ __forceinline__ void prefetch_start(const StripCursor& at, int col) {
  const WeightOperand& weight = at.params.problem.weight;
  const int row = threadIdx.x % 32;
  for (int step = 0; step < StripPlan::kStages - 1; ++step) {
    if (weight.is_direct && row < at.rows.count && col < weight.k)
      ptx::prefetch_l2(weight.row<T>(at.rows.first + row) + col);
    col += at.params.plan.warps * kSlabRowBytes / sizeof(T);
  }
  __syncwarp();
}

/// Each thread adds up the warps' sums for four outputs of one token.
template <class T>
__device__ __forceinline__ void store_strip(const StripCursor& at, ptx::SharedAddress first_sums) {
  const int token = threadIdx.x / 8;
  const int row = threadIdx.x % 8 * Epilogue::kWidth;
  if (token >= at.tokens.count) return;
  float4 sum{};
  for (int warp = 0; warp < at.params.plan.warps; ++warp) {
    sum = add(sum, ptx::shared_at<float4>(
                       strip_sum(first_sums + warp * StripPlan::kWarpBytes, token, row)));
  }
  at.params.problem.epilogue.finish<T>(at.tokens.first + token, at.rows.first + row,
                                       {sum.x, sum.y, sum.z, sum.w});
}

template <class T>
__global__ void __launch_bounds__(32 * StripPlan::kMaxWarps, 1)
    strip_kernel(const __grid_constant__ Params<StripPlan> params) {
  constexpr int kSumsOffset = StripPlan::kStages * StripPlan::kStageBytes;
  extern __shared__ __align__(1024) char strip_memory[];
  ptx::start_next_kernel();
  const ptx::SharedAddress shared = ptx::shared_address(strip_memory);
  const int warp = ptx::warp_uniform(threadIdx.x / 32);
  const ptx::SharedAddress own = shared + warp * StripPlan::kWarpBytes;
  const auto col_of = [&](const StripCursor& at) -> int {
    return (at.step * params.plan.warps + warp) * (kSlabRowBytes / sizeof(T));
  };
  const int k = params.problem.x.k;

  StripCursor copying(params);
  StripCursor at(params);
  StripProduct<T> product;
  StripCopier<T> copier;
  if (params.plan.overlaps) prefetch_start<T>(at, col_of(at));
  ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (int lead = 1; at.exists(); lead += lead < StripPlan::kStages) {
    if (copying.exists())
      copier.copy(copying, own + copying.stage * StripPlan::kStageBytes, col_of(copying));
    ptx::cp_async_commit();
    copying.advance();
    if (lead < StripPlan::kStages) continue;

    ptx::cp_async_wait<StripPlan::kStages - 1>();
    __syncwarp();
    if (col_of(at) < k)
      product.accumulate(own + at.stage * StripPlan::kStageBytes, at.tokens.count);
    __syncwarp();
    if (at.ends_patch()) {
      __syncthreads();  // The last patch's sums have been read.
      product.put(own + kSumsOffset);
      product = {};
      __syncthreads();
      store_strip<T>(at, shared + kSumsOffset);
    }
    at.advance();
  }
}

template <class T>
void launch_instance(const Params<StripPlan>& params, Device device, Stream stream) {
  const StripPlan& plan = params.plan;
  const LaunchShape shape{.grid = dim3(plan.blocks),
                          .threads = 32 * plan.warps,
                          .shared_bytes = plan.shared_bytes(),
                          .overlaps = plan.overlaps};
  launch_kernel<strip_kernel<T>>(shape, params, device, stream);
}

}  // namespace nybble::gemm
