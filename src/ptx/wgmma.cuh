// Hopper's warpgroup matrix product, with B in shared memory.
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

/// Describes 16 such rows as B's steps along k. Its columns go on in slabs `slab_bytes` apart.
__device__ __forceinline__ uint64_t swizzled_slabs(SharedAddress start, int slab_bytes) {
  return swizzled_rows(start) | static_cast<uint64_t>(slab_bytes / 16) << 16;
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
#define NYBBLE_R16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NYBBLE_R32 NYBBLE_R16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NYBBLE_R48 NYBBLE_R32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NYBBLE_R64 NYBBLE_R48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NYBBLE_R80 NYBBLE_R64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define NYBBLE_R96 NYBBLE_R80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NYBBLE_R112 NYBBLE_R96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define NYBBLE_R128 NYBBLE_R112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define NYBBLE_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define NYBBLE_SIXTEEN(i) NYBBLE_FOUR(i), NYBBLE_FOUR(i + 4), NYBBLE_FOUR(i + 8), NYBBLE_FOUR(i + 12)
#define NYBBLE_D16 NYBBLE_SIXTEEN(0)
#define NYBBLE_D32 NYBBLE_D16, NYBBLE_SIXTEEN(16)
#define NYBBLE_D48 NYBBLE_D32, NYBBLE_SIXTEEN(32)
#define NYBBLE_D64 NYBBLE_D48, NYBBLE_SIXTEEN(48)
#define NYBBLE_D80 NYBBLE_D64, NYBBLE_SIXTEEN(64)
#define NYBBLE_D96 NYBBLE_D80, NYBBLE_SIXTEEN(80)
#define NYBBLE_D112 NYBBLE_D96, NYBBLE_SIXTEEN(96)
#define NYBBLE_D128 NYBBLE_D112, NYBBLE_SIXTEEN(112)

// The operands after the sums have the numbers `count` and on.
#define NYBBLE_WGMMA_AS(type, n, count, i1, i2, i3, i4, i5, i6)                                     \
  if constexpr (std::is_array_v<A>) {                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NYBBLE_R##count \
                 "}, {%" #count ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", %" #i5 ", 1, 1, %" #i6 ";" \
                 : NYBBLE_D##count                                                                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAdds), "n"(kAcross));  \
  } else {                                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NYBBLE_R##count \
                 "}, %" #count ", %" #i1 ", %" #i2 ", 1, 1, 0, %" #i3 ";"                          \
                 : NYBBLE_D##count : "l"(a), "l"(b), "n"(kAdds), "n"(kAcross));                    \
  }
#define NYBBLE_WGMMA(n, ...)                                                                       \
  if constexpr (kCount == n / 2 && std::is_same_v<T, Float16>) { NYBBLE_WGMMA_AS("f16", n, __VA_ARGS__) } \
  if constexpr (kCount == n / 2 && std::is_same_v<T, BFloat16>) { NYBBLE_WGMMA_AS("bf16", n, __VA_ARGS__) }

/// Starts `d += a * b`, or without kAdds `d = a * b`, for 64 x 16 of A and `2 * kCount` columns of B.
/// `a` is a warp's 16 rows in four registers, or `swizzled_rows`. `b` is `swizzled_rows` with a row
/// for each column or, if kAcross, `swizzled_slabs`.
template <class T, int kAdds = 1, int kAcross = 0, int kCount, class A>
__device__ __forceinline__ void wgmma(float (&d)[kCount], const A& a, uint64_t b) {
  static_assert(kCount % 16 == 0 && (kCount <= 64 || kCount == 128));
  NYBBLE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
  NYBBLE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
  NYBBLE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
  NYBBLE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
  NYBBLE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
}
// clang-format on

}  // namespace nybble::ptx
