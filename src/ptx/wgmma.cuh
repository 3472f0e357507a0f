// Hopper's warpgroup matrix product, with A in registers and B in shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "formats/number.h"
#include "ptx/shared.cuh"

namespace nybble::ptx {

/// Describes rows of 128 bytes in the 128-byte swizzle, as a tensor copy leaves them at a multiple
/// of 1024. `start` may be up to 96 bytes into the first row.
__device__ __forceinline__ uint64_t swizzled_rows(SharedAddress start) {
  constexpr uint64_t kEightRows = 1024 / 16;
  constexpr uint64_t kSwizzle128 = 1;
  return (start & 0x3ffff) / 16 | kEightRows << 32 | kSwizzle128 << 62;
}

/// Orders this thread's register writes before the products that follow.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most `kPending` committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving accesses of these registers across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void wgmma_hold(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

template <int kCount>
__device__ __forceinline__ void wgmma_hold(uint32_t (&operand)[kCount]) {
#pragma unroll
  for (uint32_t& word : operand) asm volatile("" : "+r"(word)::"memory");
}

// clang-format off
#define NYBBLE_REGS16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NYBBLE_REGS32 NYBBLE_REGS16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NYBBLE_REGS48 NYBBLE_REGS32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NYBBLE_REGS64 NYBBLE_REGS48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NYBBLE_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define NYBBLE_SIXTEEN(i) NYBBLE_FOUR(i), NYBBLE_FOUR(i + 4), NYBBLE_FOUR(i + 8), NYBBLE_FOUR(i + 12)
#define NYBBLE_WGMMA_AS(type, n, sums, inputs, ...)                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                  \
               " {" sums "}, " inputs ", 1, 1, 1, 0;"                                           \
               : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define NYBBLE_WGMMA(n, ...)                                                                    \
  if constexpr (kCount == n / 2 && std::is_same_v<T, Float16>) NYBBLE_WGMMA_AS("f16", n, __VA_ARGS__); \
  if constexpr (kCount == n / 2 && std::is_same_v<T, BFloat16>) NYBBLE_WGMMA_AS("bf16", n, __VA_ARGS__)

/// Starts `d += a * b` for 64 x 16 of A, a warp's 16 rows in each warp, and `2 * kCount` rows of B.
template <class T, int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b) {
  static_assert(kCount % 16 == 0 && kCount <= 64);
  NYBBLE_WGMMA(32, NYBBLE_REGS16, "{%16, %17, %18, %19}, %20", NYBBLE_SIXTEEN(0));
  NYBBLE_WGMMA(64, NYBBLE_REGS32, "{%32, %33, %34, %35}, %36", NYBBLE_SIXTEEN(0), NYBBLE_SIXTEEN(16));
  NYBBLE_WGMMA(96, NYBBLE_REGS48, "{%48, %49, %50, %51}, %52", NYBBLE_SIXTEEN(0), NYBBLE_SIXTEEN(16),
               NYBBLE_SIXTEEN(32));
  NYBBLE_WGMMA(128, NYBBLE_REGS64, "{%64, %65, %66, %67}, %68", NYBBLE_SIXTEEN(0), NYBBLE_SIXTEEN(16),
               NYBBLE_SIXTEEN(32), NYBBLE_SIXTEEN(48));
}
// clang-format on

#undef NYBBLE_REGS16
#undef NYBBLE_REGS32
#undef NYBBLE_REGS48
#undef NYBBLE_REGS64
#undef NYBBLE_FOUR
#undef NYBBLE_SIXTEEN
#undef NYBBLE_WGMMA_AS
#undef NYBBLE_WGMMA

}  // namespace nybble::ptx
