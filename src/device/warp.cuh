// Exchanges between the lanes of a warp: all of them, unless `members` has fewer.
#pragma once

#include <cstdint>
#include <cstring>

namespace nybble {

template <class Value>
__device__ __forceinline__ Value from_lane(Value value, int lane, unsigned members = ~0U) {
  uint32_t words[sizeof(Value) / 4];
  static_assert(sizeof(words) == sizeof(Value));
  memcpy(words, &value, sizeof(Value));
#pragma unroll
  for (uint32_t& word : words) word = __shfl_sync(members, word, lane);
  memcpy(&value, words, sizeof(Value));
  return value;
}

/// Gives each run of so many lanes the same result, if `combine` is commutative.
template <class Value, class Combine>
__device__ __forceinline__ Value warp_reduce(Value value, const Combine& combine, int lanes = 32,
                                             unsigned members = ~0U) {
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value = combine(value, from_lane(value, threadIdx.x ^ distance, members));
  return value;
}

/// The sum over this lane and those before it.
template <class Value>
__device__ __forceinline__ Value warp_scan(Value value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Value before = __shfl_up_sync(~0U, value, distance);
    if (threadIdx.x % 32 >= distance) value += before;
  }
  return value;
}

}  // namespace nybble
