#pragma once

#include <type_traits>

namespace nybble {

/// Four sums, float or int.
template <class Sum>
using Four = std::conditional_t<std::is_same_v<Sum, float>, float4, int4>;

template <class Vector>
__device__ __forceinline__ Vector add(Vector a, Vector b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

}  // namespace nybble
