// Vectors for the CPU back ends, and code that uses AVX2 and FMA where the processor has them.
#pragma once

#include <cstring>

#include "runtime/host_device.h"

namespace nybble {

inline constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));

NYBBLE_HD float add_lanes(const Floats& sum) {
  return (sum[0] + sum[4] + (sum[2] + sum[6])) + (sum[1] + sum[5] + (sum[3] + sum[7]));
}

inline bool has_wide_vectors() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return true;
#endif
}

/// Calls a function, with all that it calls inlined. It needs `has_wide_vectors`.
template <class Function>
#ifdef __x86_64__
__attribute__((target("avx2,fma"), flatten))
#endif
void call_wide(const Function& function) {
  function();
}

template <class Function>
void call_fastest(const Function& function) {
  has_wide_vectors() ? call_wide(function) : function();
}

template <class Job, class... Arguments>
void run_fastest(const Arguments&... arguments) {
  call_fastest([&] { Job(arguments...).run(); });
}

}  // namespace nybble
