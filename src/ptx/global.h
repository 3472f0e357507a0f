// Accesses of global memory under a predicate. Written in C++, each would become a branch around
// all the work on its address and its value. The host gets that form.
#pragma once

#include <cstdint>
#include <cstring>

#include "runtime/host_device.h"

#define NYBBLE_IF "{ .reg .pred p; setp.ne.b32 p, "

namespace nybble::ptx {

/// Keeps the compiler from working an address out again, in a longer way, from what it came from.
template <class T>
NYBBLE_HD T* opaque(T* address) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(address));
#endif
  return address;
}

NYBBLE_HD void prefetch_l2([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

template <int kBytes>
NYBBLE_HD void load_if(uint32_t* words, const void* source, bool wanted) {
#ifdef __CUDA_ARCH__
  if constexpr (kBytes == 4) {
    asm volatile(NYBBLE_IF "%2, 0; @p ld.global.b32 %0, [%1]; }"
                 : "+r"(words[0])
                 : "l"(source), "r"(int{wanted})
                 : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile(NYBBLE_IF "%3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]; }"
                 : "+r"(words[0]), "+r"(words[1])
                 : "l"(source), "r"(int{wanted})
                 : "memory");
  } else {
    asm volatile(NYBBLE_IF "%5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(source), "r"(int{wanted})
                 : "memory");
  }
#else
  if (wanted) std::memcpy(words, source, kBytes);
#endif
}

template <int kBytes>
NYBBLE_HD void store_if(void* target, const uint32_t* words, bool wanted) {
#ifdef __CUDA_ARCH__
  if constexpr (kBytes == 2) {
    asm volatile(NYBBLE_IF "%0, 0; @p st.global.b16 [%1], %2; }" ::"r"(int{wanted}), "l"(target),
                 "r"(words[0])
                 : "memory");
  } else if constexpr (kBytes == 4) {
    asm volatile(NYBBLE_IF "%0, 0; @p st.global.b32 [%1], %2; }" ::"r"(int{wanted}), "l"(target),
                 "r"(words[0])
                 : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile(NYBBLE_IF "%0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(int{wanted}),
                 "l"(target), "r"(words[0]), "r"(words[1])
                 : "memory");
  } else {
    asm volatile(NYBBLE_IF
                 "%0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int{wanted}),
                 "l"(target), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
#else
  if (wanted) std::memcpy(target, words, kBytes);
#endif
}

#ifdef __CUDACC__
// 16 bytes as one relaxed access, which the whole GPU sees entirely or not at all.

__device__ __forceinline__ void store_whole(void* target, uint64_t low, uint64_t high) {
  asm volatile(
      "{ .reg .b128 both; mov.b128 both, {%1, %2}; st.relaxed.gpu.global.b128 [%0], both; }" ::"l"(
          target),
      "l"(low), "l"(high)
      : "memory");
}

__device__ __forceinline__ void load_whole(const void* source, uint64_t& low, uint64_t& high) {
  asm volatile(
      "{ .reg .b128 both; ld.relaxed.gpu.global.b128 both, [%2]; mov.b128 {%0, %1}, both; }"
      : "=l"(low), "=l"(high)
      : "l"(source)
      : "memory");
}
#endif

}  // namespace nybble::ptx

#undef NYBBLE_IF
