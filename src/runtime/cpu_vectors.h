// The CPU back end's vectors, and its loop over jobs.
//
// Code is a template over a set of instructions. `Set::call` inlines all of it into one function
// that is compiled for that set. A hot loop gets such a function of its own, and so all the
// registers. An unoptimized build inlines less, so vectors go by reference.
#pragma once

#include <cstring>
#include <utility>

#include "runtime/host_device.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace nybble::cpu {

template <class T, int kCount>
using Vector __attribute__((vector_size(kCount * sizeof(T)))) = T;

template <int kLanes_>
struct Lanes {
  static constexpr int kLanes = kLanes_;
  using Floats = Vector<float, kLanes>;
  using Ints = Vector<int32_t, kLanes>;

  static void lower(Floats& lanes, const Floats& most) { lanes = most < lanes ? most : lanes; }
};

/// What any processor has.
struct Plain : Lanes<4> {
  template <class Function>
  __attribute__((noinline, flatten)) static void call(const Function& function) {
    function();
  }

  /// Gives each lane a byte. They come in runs of eight, which start `step` bytes apart.
  static void widen(Ints& lanes, const void* bytes, int /*step*/) {
    for (int i = 0; i < kLanes; ++i) lanes[i] = static_cast<const uint8_t*>(bytes)[i];
  }

  /// Fills the lanes with the same four values, which are aligned to their size.
  static void repeat(Floats& lanes, const float* four) {
    for (int i = 0; i < kLanes; ++i) lanes[i] = four[i % 4];
  }
};

#ifdef __x86_64__
#define NYBBLE_AVX2 __attribute__((target("avx2,fma,f16c"), flatten))
#define NYBBLE_AVX512 __attribute__((target("avx512vl,avx512bw,avx512dq,fma,f16c"), flatten))

struct Avx2 : Lanes<8> {
  template <class Function>
  NYBBLE_AVX2 __attribute__((noinline)) static void call(const Function& function) {
    function();
  }

  NYBBLE_AVX2 static void widen(Ints& lanes, const void* bytes, int /*step*/) {
    lanes = reinterpret_cast<Ints>(
        _mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(bytes))));
  }

  NYBBLE_AVX2 static void repeat(Floats& lanes, const float* four) {
    lanes = _mm256_broadcast_ps(reinterpret_cast<const __m128*>(four));
  }

  NYBBLE_AVX2 static void from_fp16(Floats& lanes, const void* values) {
    lanes = _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(values)));
  }
};

struct Avx512 : Lanes<16> {
  template <class Function>
  NYBBLE_AVX512 __attribute__((noinline)) static void call(const Function& function) {
    function();
  }

  NYBBLE_AVX512 static void widen(Ints& lanes, const void* bytes, int step) {
    int64_t low;
    int64_t high;
    std::memcpy(&low, bytes, sizeof(low));
    std::memcpy(&high, static_cast<const char*>(bytes) + step, sizeof(high));
    const __m128i both =
        step == 8 ? _mm_loadu_si128(static_cast<const __m128i*>(bytes)) : __m128i{low, high};
    lanes = reinterpret_cast<Ints>(_mm512_cvtepu8_epi32(both));
  }

  // In a function that is not for AVX-512, GCC 16 compares such vectors lane by lane.
  NYBBLE_AVX512 static void lower(Floats& lanes, const Floats& most) {
    lanes = _mm512_min_ps(most, lanes);
  }

  NYBBLE_AVX512 static void repeat(Floats& lanes, const float* four) {
    lanes = _mm512_broadcast_f32x4(_mm_load_ps(four));
  }

  NYBBLE_AVX512 static void from_fp16(Floats& lanes, const void* values) {
    lanes = _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(values)));
  }
};
#endif

enum class Instructions { kPlain, kAvx2, kAvx512 };

/// The best that the processor has, and that `NYBBLE_CPU` allows.
Instructions instructions();

template <class Set, class Job>
void for_each_job_with(int64_t count, int64_t grain, const Job& job) {
#pragma omp parallel for schedule(dynamic, grain) if (count > grain)
  for (int64_t index = 0; index < count; ++index)
    Set::call([&] { job.template operator()<Set>(index); });
}

/// Calls `job.operator()<Set>(index)` for each index below `count`. Threads take `grain` at a time.
template <class Job>
void for_each_job(int64_t count, int64_t grain, const Job& job) {
  switch (instructions()) {
#ifdef __x86_64__
    case Instructions::kAvx512: return for_each_job_with<Avx512>(count, grain, job);
    case Instructions::kAvx2: return for_each_job_with<Avx2>(count, grain, job);
#endif
    default: return for_each_job_with<Plain>(count, grain, job);
  }
}

/// Adds lanes that are kStep apart. The first of two gets their sum in `a`, and the second in `b`.
template <int kStep, class Floats>
NYBBLE_HD void add_lanes(Floats& a, const Floats& b) {
  constexpr int kLanes = sizeof(Floats) / sizeof(float);
  [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    a = __builtin_shufflevector(a, b, (kLane & kStep ? kLanes : 0) + kLane...) +
        __builtin_shufflevector(a, b, (kLane & kStep ? kLanes : 0) + (kLane ^ kStep)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

/// Asks for the lines of some bytes that the processor cannot foresee.
NYBBLE_HD void prefetch(const void* first, int bytes) {
  for (int byte = 0; byte < bytes; byte += 64)
    __builtin_prefetch(static_cast<const char*>(first) + byte, 0, 2);
}

}  // namespace nybble::cpu
