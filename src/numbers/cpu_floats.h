// Converts vectors and runs of numbers to fp32 on the CPU.
#pragma once

#include "numbers/narrow.h"
#include "runtime/cpu_vectors.h"

namespace nybble::cpu {

/// `T::value()` for an 8-bit format, with a byte in each lane.
template <class Set, class T, class Floats, class Ints>
NYBBLE_HD void values_of(Floats& values, const Ints& bytes) {
  if constexpr (std::is_same_v<T, Int8>) {
    values = __builtin_convertvector((bytes ^ 0x80) - 0x80, Floats);
  } else {
    const Ints fields = bytes & 0x7f;
    // Read as a normal number, a subnormal one is too large: its value is the lower of these.
    auto size = reinterpret_cast<Floats>((fields + ((127 - 7) << 3)) << 20);
    Set::lower(size, 2 * size - 0x1p-6F);
    const Ints nan = (0x7e - fields) >> 31;  // Not `==`: see `Avx512::lower`.
    values = reinterpret_cast<Floats>(reinterpret_cast<Ints>(size) | nan | (bytes & 0x80) << 24);
  }
}

/// `target` is aligned to a vector.
template <class Set, class T>
NYBBLE_HD void to_floats(float* __restrict target, const T* source, int count) {
  int done = 0;
  // Compilers do well with the other formats.
  if constexpr (!std::is_same_v<Set, Plain> && (sizeof(T) == 1 || std::is_same_v<T, Float16>)) {
    for (; done + Set::kLanes <= count; done += Set::kLanes) {
      auto& values = *reinterpret_cast<Set::Floats*>(target + done);
      if constexpr (sizeof(T) == 1) {
        typename Set::Ints bytes;
        Set::widen(bytes, source + done, 8);
        values_of<Set, T>(values, bytes);
      } else {
        Set::from_fp16(values, source + done);
      }
    }
  }
  for (int i = done; i < count; ++i) target[i] = source[i].value();
}

template <class Set>
NYBBLE_HD void to_floats(float* target, const void* source, DType dtype, int count) {
  const auto convert = [&]<class T>() {
    Set::call([&] { to_floats<Set>(target, static_cast<const T*>(source), count); });
  };
  if (dtype == DType::kInt8) return convert.template operator()<Int8>();
  if (dtype == DType::kFloat8E4M3) return convert.template operator()<E4M3>();
  dispatch_float(dtype, convert);
}

}  // namespace nybble::cpu
