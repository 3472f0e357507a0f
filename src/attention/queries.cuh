// Converts queries in shared memory to fp16, in which e4m3 keys are multiplied.
#pragma once

#include "attention/problem.h"
#include "device/slabs.h"
#include "ptx/shared.cuh"

namespace nybble::attn {

/// Eight adjacent lanes convert one row of slabs that have kSlabRows. `put(col, eight)` stores
/// eight values. It returns what they must be multiplied by.
///
/// A power of two brings a bf16 query into fp16's range. That keeps every bit of the values within
/// 2^-31 of its largest.
template <int kSlabs, int kSlabRows, class Put>
__device__ __forceinline__ float convert_query(DType dtype, ptx::SharedAddress slabs, int row,
                                               const Put& put) {
  const int first_col = threadIdx.x % 8 * 8;
  const auto at = [&](int byte) {
    return slabs + byte / kSlabRowBytes * kSlabRows * kSlabRowBytes +
           slab_offset(row, byte % kSlabRowBytes);
  };
  uint4 eights[kSlabs];
  const auto for_each_word = [&](const auto& function) {
#pragma unroll
    for (uint4& eight : eights) {
      for (uint32_t* word : {&eight.x, &eight.y, &eight.z, &eight.w}) function(*word);
    }
  };
#pragma unroll
  for (int i = 0; i < kSlabs; ++i) {
    const int col = first_col + i * kSlabCols;
    eights[i] = dtype == DType::kFloat8E4M3 ? E4M3::widen(ptx::shared_at<uint2>(at(col)))
                                            : ptx::shared_at<uint4>(at(2 * col));
  }

  __syncwarp();  // `put` may overwrite the row.
  int exponent = 127;
  if (dtype == DType::kBFloat16) {
    uint32_t top = 0;  // Only its exponent counts.
    for_each_word([&](uint32_t word) { top = __vmaxu2(top, word & 0x7fff7fff); });
    for (const int lanes : {1, 2, 4}) top = __vmaxu2(top, __shfl_xor_sync(~0U, top, lanes));
    exponent = max(static_cast<int>(max(top >> 23, (top & 0xffff) >> 7)) - 14, 1);
    const float factor = __int_as_float((254 - exponent) << 23);
    for_each_word([&](uint32_t& word) {
      word = Float16::pair(__uint_as_float(word << 16) * factor,
                           __uint_as_float(word & 0xffff0000) * factor);
    });
  }
#pragma unroll
  for (int i = 0; i < kSlabs; ++i) put(first_col + i * kSlabCols, eights[i]);
  return __int_as_float(exponent << 23);
}

}  // namespace nybble::attn
