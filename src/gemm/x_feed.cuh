// Fills slabs of x on Hopper.
#pragma once

#include "device/ring.cuh"
#include "gemm/gather.cuh"
#include "gemm/params.h"
#include "ptx/copy.cuh"
#include "ptx/pair.cuh"

namespace nybble::gemm {

/// How many threads arrive on a slot's barrier for x.
template <class Plan>
__device__ int x_arrivals(const Params<Plan>& params) {
  return params.x_copy == XCopy::kGather ? 32 : 1;
}

/// Called by a whole warp, once the previous kernel has ended. Columns past k become zeros. Rows
/// past the tokens hold anything, and their sums are never stored. `kSlabs` is a chunk's: 8-bit x
/// is always direct.
template <int kSlabs, class Plan>
__device__ __forceinline__ void copy_x(const Params<Plan>& params, RingSlot slot, int first_slab,
                                       Range tokens) {
  const Slabs& slabs = params.plan.slabs;
  if (kSlabs == kChunkSlabs && params.x_copy == XCopy::kGather) {
#pragma unroll 1
    for (int col = 2 * (threadIdx.x % 32); col < slabs.count * kSlabCols; col += kSlabCols) {
      const ColumnGather gather(params.problem.x, first_slab * kSlabCols + col);
#pragma unroll 1
      for (int token = 0; token < tokens.count; ++token) {
        ptx::shared_at<uint32_t>(slot.data + slabs.offset(token, col)) =
            gather(tokens.first + token);
      }
    }
    ptx::fence_async_proxy();
    return ptx::mbarrier_arrive(slot.full());
  }

  if (!ptx::elect_one()) return;
  ptx::mbarrier_expect(slot.full(), Slabs{params.x_rows, slabs.count}.bytes());
  if (params.x_copy == XCopy::kAllSlabs) {
    return ptx::cp_async_tensor(slot.data, &params.x_map, {0, tokens.first, first_slab},
                                slot.full());
  }
#pragma unroll 1
  for (int slab = 0; slab < slabs.count; ++slab) {
    ptx::cp_async_tensor(slot.data + slab * slabs.slab_bytes(), &params.x_map,
                         {(first_slab + slab) * kSlabRowBytes, tokens.first, 0}, slot.full());
  }
}

/// For two blocks with the same tokens, whose chunk is one slab. Each copies half of it for both.
__device__ __forceinline__ void copy_half_of_x(const Params<BatchPlan>& params, RingSlot slot,
                                               int slab, int first_token, int side) {
  if (!ptx::elect_one()) return;
  const int rows_before = side * params.x_rows;
  const bool all = params.x_copy == XCopy::kAllSlabs;
  ptx::mbarrier_expect(slot.full(), 2 * params.x_rows * kSlabRowBytes);
  ptx::cp_async_tensor_to_pair(
      slot.data + rows_before * kSlabRowBytes, &params.x_map,
      {all ? 0 : slab * kSlabRowBytes, first_token + rows_before, all ? slab : 0}, slot.full());
}

}  // namespace nybble::gemm
