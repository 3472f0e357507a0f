// Fills slabs of x on Hopper.
#pragma once

#include "device/ring.cuh"
#include "gemm/gather.cuh"
#include "gemm/params.h"
#include "ptx/copy.cuh"

namespace nybble::gemm {

/// How many threads arrive on a slot's barrier for x.
template <class Plan>
__device__ int x_arrivals(const Params<Plan>& params) {
  return params.x_copy == XCopy::kGather ? 32 : 1;
}

/// Called by a whole warp, once the previous kernel has ended. Columns past k become zeros. Rows
/// past the tokens hold anything, and their sums are never stored.
template <class Plan>
__device__ __forceinline__ void copy_x(const Params<Plan>& params, RingSlot slot, int first_slab,
                                       Range tokens) {
  const Slabs& slabs = params.plan.slabs;
  if (params.x_copy == XCopy::kGather) {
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
  ptx::mbarrier_expect(slot.full(), slabs.bytes());
  if (params.x_copy == XCopy::kAllSlabs) {
    return ptx::cp_async_tensor(slot.data, &params.x_map, {0, tokens.first, first_slab},
                                slot.full());
  }
#pragma unroll 1
  for (int slab = 0; slab < slabs.count; ++slab) {
    ptx::cp_async_tensor(slot.data + slab * slabs.slab_bytes(), &params.x_map,
                         {(first_slab + slab) * kSlabCols, tokens.first, 0}, slot.full());
  }
}

}  // namespace nybble::gemm
