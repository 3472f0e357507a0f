#pragma once

#include <cstdint>

namespace nybble {

/// Brings a kernel's parameters into the constant cache. Otherwise the first use of each line waits
/// for the memory, which is slow while other blocks keep it busy. Called by a whole warp.
template <class Params>
__device__ __forceinline__ void warm_constants(const Params& params) {
  constexpr int kLineWords = 16;
  constexpr int kWords = sizeof(Params) / sizeof(uint32_t);
  const auto* words = reinterpret_cast<const uint32_t*>(&params);
  uint32_t seen = words[kWords - 1];
#pragma unroll 1
  for (int word = threadIdx.x % 32 * kLineWords; word < kWords; word += 32 * kLineWords)
    seen |= words[word];
  // The compiler would drop loads whose values are not used.
  if (seen == 0x9e3779b9) __nanosleep(0);
  __syncwarp();
}

}  // namespace nybble
