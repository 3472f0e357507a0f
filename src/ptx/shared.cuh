// Shared memory by its 32-bit address. Kernels step these addresses through their loops; given
// generic pointers, the compiler derives each one again from a slow special register.
#pragma once

#include <cstdint>

namespace nybble::ptx {

using SharedAddress = uint32_t;

/// Tells the compiler that all lanes agree, and keeps it from recomputing the value where it is
/// used.
template <class Value>
__device__ __forceinline__ Value warp_uniform(Value value) {
  return __shfl_sync(~0U, value + threadIdx.x % 32, 0);
}

/// Keeps the compiler from recomputing a lane's own value where it is used.
template <class Value>
__device__ __forceinline__ Value pinned(Value value) {
  return __shfl_sync(~0U, value, threadIdx.x);
}

/// The lane's index, read here and now. What follows from it then holds no register before this.
__device__ __forceinline__ unsigned fresh_lane() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane < 32);
  return lane;
}

/// A conversion that stays in its branch, where it also serves as the move to another register.
__device__ __forceinline__ float to_float_here(int value) {
  float result;
  asm volatile("cvt.rn.f32.s32 %0, %1;" : "=f"(result) : "r"(value));
  return result;
}

__device__ __forceinline__ float to_float_here(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  return warp_uniform(static_cast<int>(__cvta_generic_to_shared(pointer)));
}

template <class Value>
__device__ __forceinline__ Value& shared_at(SharedAddress address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

/// Loads four 8 x 8 matrices of 16-bit values. Lane `8 * i + r` gives row `r` of matrix `i`.
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&matrices)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void ldmatrix_x4_transposed(uint32_t (&matrices)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row)
               : "memory");
}

/// Stores four such matrices. It needs sm_90.
__device__ __forceinline__ void stmatrix_x4(SharedAddress row, const uint32_t (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

/// The same, transposed.
__device__ __forceinline__ void stmatrix_x4_transposed(SharedAddress row,
                                                       const uint32_t (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

}  // namespace nybble::ptx
