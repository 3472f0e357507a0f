// Four adjacent values of an 8-, 16- or 32-bit format, in whole registers.
#pragma once

#include "numbers/number.h"
#include "ptx/global.h"

namespace nybble {

template <class T>
class Quad {
 public:
  NYBBLE_HD static Quad from(const float (&values)[4]) {
    Quad quad;
#ifdef __CUDA_ARCH__
    if constexpr (kPerWord == 4) {
      quad.words_[0] = T::quad(values);
    } else if constexpr (kPerWord == 2) {
      for (int i = 0; i < 2; ++i) quad.words_[i] = T::pair(values[2 * i], values[2 * i + 1]);
    } else
#endif
      for (int i = 0; i < 4; ++i) quad.put(i, T::from(values[i]));
    return quad;
  }

  /// The first two values of each, in turn.
  NYBBLE_HD static Quad interleave(const Quad& even, const Quad& odd) {
    Quad quad;
    for (int i = 0; i < 4; ++i) quad.put(i, (i % 2 == 0 ? even : odd).get(i / 2));
    return quad;
  }

  NYBBLE_HD float operator[](int index) const { return get(index).value(); }

  // These move the first kCount values, or as many of them as are `available`, if they are
  // `wanted`. At least one is then available. kVector promises all, at an address aligned to their
  // size.

  template <int kCount, bool kVector>
  NYBBLE_HD static Quad read(const T* source, int available, bool wanted) {
    Quad quad;
    if constexpr (kVector) {
      ptx::load_if<kCount * sizeof(T)>(quad.words_, source, wanted);
    } else if (wanted) {
      for (int i = 0; i < kCount; ++i) quad.put(i, source[i < available ? i : 0]);
    }
    return quad;
  }

  template <int kCount, bool kVector>
  NYBBLE_HD void write(T* target, int available, bool wanted) const {
    if constexpr (kVector) {
      ptx::store_if<kCount * sizeof(T)>(target, words_, wanted);
    } else if (wanted) {
      for (int i = 0; i < kCount; ++i) {
        if (i < available) target[i] = get(i);
      }
    }
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(T);

  NYBBLE_HD T get(int index) const {
    return {static_cast<decltype(T::bits)>(words_[index / kPerWord] >>
                                           (index % kPerWord * 32 / kPerWord))};
  }

  NYBBLE_HD void put(int index, T value) {
    words_[index / kPerWord] |= uint32_t{value.bits} << (index % kPerWord * 32 / kPerWord);
  }

  uint32_t words_[4 / kPerWord] = {};
};

}  // namespace nybble
