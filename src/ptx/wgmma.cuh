// Hopper's warpgroup matrix product, with B in shared memory.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "numbers/narrow.h"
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

/// Describes rows in cores of eight rows by 16 bytes, without a swizzle. The cores of eight rows
/// follow each other, and the next eight rows are `stride` bytes on.
__device__ __forceinline__ uint64_t cores(SharedAddress start, int stride) {
  return (start & 0x3ffff) / 16 | uint64_t{128 / 16} << 16 |
         static_cast<uint64_t>(stride / 16) << 32;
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

/// Keeps ptxas from moving the next wait ahead of the work that gives `value`. It takes an
/// instruction that keeps its place, and that only a profiler could notice.
__device__ __forceinline__ void wgmma_wait_after(float value) {
  asm volatile("{ .reg .pred p; setp.eq.f32 p, %0, 0f3f800001; @p pmevent 0; }" ::"f"(value)
               : "memory");
}

/// Keeps the compiler from moving accesses of these registers across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void wgmma_hold(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <std::integral Word, int kCount>
__device__ __forceinline__ void wgmma_hold(Word (&operand)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(operand[i])::"memory");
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
#define NYBBLE_FOUR(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define NYBBLE_SIXTEEN(c, i) NYBBLE_FOUR(c, i), NYBBLE_FOUR(c, i + 4), NYBBLE_FOUR(c, i + 8), NYBBLE_FOUR(c, i + 12)
#define NYBBLE_D16(c) NYBBLE_SIXTEEN(c, 0)
#define NYBBLE_D32(c) NYBBLE_D16(c), NYBBLE_SIXTEEN(c, 16)
#define NYBBLE_D48(c) NYBBLE_D32(c), NYBBLE_SIXTEEN(c, 32)
#define NYBBLE_D64(c) NYBBLE_D48(c), NYBBLE_SIXTEEN(c, 48)
#define NYBBLE_D80(c) NYBBLE_D64(c), NYBBLE_SIXTEEN(c, 64)
#define NYBBLE_D96(c) NYBBLE_D80(c), NYBBLE_SIXTEEN(c, 80)
#define NYBBLE_D112(c) NYBBLE_D96(c), NYBBLE_SIXTEEN(c, 96)
#define NYBBLE_D128(c) NYBBLE_D112(c), NYBBLE_SIXTEEN(c, 112)

// Each row is n, the number of sums, and the numbers of the operands after the first that follows them.
#define NYBBLE_SIZES(X)                                                                            \
  X(32, 16, 17, 18, 19, 20, 21, 22) X(64, 32, 33, 34, 35, 36, 37, 38)                              \
  X(96, 48, 49, 50, 51, 52, 53, 54) X(128, 64, 65, 66, 67, 68, 69, 70)                             \
  X(192, 96, 97, 98, 99, 100, 101, 102) X(256, 128, 129, 130, 131, 132, 133, 134)

// `with_a` and `without_a` are the last operands, with A in registers and in shared memory.
#define NYBBLE_WGMMA_INTO(name, c, with_a, without_a, n, count, i1, i2, i3, i4, i5)                \
  if constexpr (std::is_array_v<A>) {                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n name " {" NYBBLE_R##count "}, {%" #count   \
                 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", %" #i5 with_a ";"                     \
                 : NYBBLE_D##count(c)                                                              \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAdds), "n"(kAcross));  \
  } else {                                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n name " {" NYBBLE_R##count "}, %" #count    \
                 ", %" #i1 ", %" #i2 without_a ";"                                                 \
                 : NYBBLE_D##count(c) : "l"(a), "l"(b), "n"(kAdds), "n"(kAcross));                 \
  }
#define NYBBLE_WGMMA_AS(Type, name, c, with_a, without_a, n, count, ...)                           \
  if constexpr (kCount == count && std::is_same_v<T, Type>) {                                      \
    if constexpr (kAdds) { NYBBLE_WGMMA_INTO(name, "+" c, with_a, without_a, n, count, __VA_ARGS__) } \
    else { NYBBLE_WGMMA_INTO(name, "=" c, with_a, without_a, n, count, __VA_ARGS__) }              \
  }
#define NYBBLE_WGMMA(n, count, i1, i2, i3, i4, i5, i6)                                             \
  NYBBLE_WGMMA_AS(Float16, "k16.f32.f16.f16", "f", ", 1, 1, %" #i6, ", 1, 1, 0, %" #i3, n, count, i1, i2, i3, i4, i5) \
  NYBBLE_WGMMA_AS(BFloat16, "k16.f32.bf16.bf16", "f", ", 1, 1, %" #i6, ", 1, 1, 0, %" #i3, n, count, i1, i2, i3, i4, i5) \
  NYBBLE_WGMMA_AS(E4M3, "k32.f32.e4m3.e4m3", "f", ", 1, 1", ", 1, 1", n, count, i1, i2, i3, i4, i5) \
  NYBBLE_WGMMA_AS(Int8, "k32.s32.s8.s8", "r", "", "", n, count, i1, i2, i3, i4, i5)
#define NYBBLE_WGMMA_SPARSE(n, count, i1, i2, ...)                                                 \
  if constexpr (kCount == count) {                                                                 \
    asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" #n "k64.s32.s8.s8 {" NYBBLE_R##count       \
                 "}, %" #count ", %" #i1 ", %" #i2 ", 0, 1;"                                       \
                 : NYBBLE_D##count("+r") : "l"(a), "l"(b), "r"(places));                           \
  }

template <int kCount>
concept WgmmaSums = kCount % (kCount <= 64 ? 16 : 32) == 0 && kCount <= 128;

/// Starts `d += a * b`, or without kAdds `d = a * b`, for 64 rows by 32 bytes of A and `2 * kCount` columns of B.
/// `a` is a warp's 16 rows in four registers, `swizzled_rows` or `cores`. `b` is `swizzled_rows` with a row
/// for each column or, in 16 bits and if kAcross, `swizzled_slabs`.
template <class T, int kAdds = 1, int kAcross = 0, class Sum, int kCount, class A>
__device__ __forceinline__ void wgmma(Sum (&d)[kCount], const A& a, uint64_t b) requires WgmmaSums<kCount> {
  NYBBLE_SIZES(NYBBLE_WGMMA)
}

/// The same for 64 columns of a sparse int8 A. `places` is as for `mma_sparse_m16n8k64`.
template <int kCount>
__device__ __forceinline__ void wgmma_sparse(int (&d)[kCount], uint64_t a, uint64_t b, uint32_t places) requires WgmmaSums<kCount> {
  NYBBLE_SIZES(NYBBLE_WGMMA_SPARSE)
}
// clang-format on

}  // namespace nybble::ptx
