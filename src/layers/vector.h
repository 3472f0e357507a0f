// Adjacent values that one instruction moves.
#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "numbers/narrow.h"
#include "ptx/global.h"

namespace nybble::layers {

template <class T, int kWidth>
struct alignas(smaller<int>(kWidth * sizeof(T), 16)) Vector {
  using Elements = std::array<T, kWidth>;

  // Otherwise each element would get a register of its own. Wider vectors are for the CPU.
  static constexpr bool kInWords = kWidth > 1 && kWidth <= 8;
  std::conditional_t<!kInWords, Elements, std::array<uint32_t, (sizeof(Elements) + 3) / 4>> words;

  NYBBLE_HD static Vector at(const void* data, int64_t index) {
    return static_cast<const Vector*>(data)[index];
  }

  /// Reads the first `count` values from any address. The others become zeros.
  NYBBLE_HD void read(const void* data, int64_t index, int count) {
    const T* first = static_cast<const T*>(data) + index * kWidth;
    if (count == kWidth) return void(memcpy(this, first, sizeof *this));
    *this = {};
    memcpy(this, first, count * sizeof(T));
  }

  /// Zeros, unless it is `wanted`.
  NYBBLE_HD static Vector at_if(bool wanted, const void* data, int64_t index) {
    Vector vector{};
    ptx::load_if<sizeof(Vector)>(vector.words.data(),
                                 static_cast<const Vector*>(data) + (wanted ? index : 0), wanted);
    return vector;
  }

  NYBBLE_HD static void store(void* data, int64_t index, const float (&values)[kWidth]) {
    Vector vector;
    if constexpr (sizeof(T) == 1) {
      vector = std::bit_cast<Vector>(T::quad(values));
#ifdef __CUDA_ARCH__
    } else if constexpr (sizeof(T) == 2 && kWidth > 1) {
      for (int i = 0; i < kWidth / 2; ++i)
        vector.words[i] = T::pair(values[2 * i], values[2 * i + 1]);
#endif
    } else {
      Elements elements;
      for (int i = 0; i < kWidth; ++i) elements[i] = T::from(values[i]);
      vector = std::bit_cast<Vector>(elements);
    }
    static_cast<Vector*>(data)[index] = vector;
  }

  NYBBLE_HD T element(int index) const {
    if constexpr (kInWords) {
      return std::bit_cast<Elements>(words)[index];
    } else {
      return words[index];
    }
  }
  NYBBLE_HD float operator[](int index) const { return element(index).value(); }

  NYBBLE_HD float squares() const {
    float sum = 0;
    for (int i = 0; i < kWidth; ++i) sum = fmaf((*this)[i], (*this)[i], sum);
    return sum;
  }
};

/// Rows are moved so many values at a time if they allow it, and else one at a time.
inline constexpr int kRowWidth = 8;

inline bool has_vector_rows(std::initializer_list<std::optional<TensorView>> views) {
  return std::all_of(views.begin(), views.end(), [](const std::optional<TensorView>& view) {
    return !view || view->data == nullptr ||
           (reinterpret_cast<uintptr_t>(view->data) % 16 == 0 &&
            view->shape[view->rank - 1] % kRowWidth == 0 &&
            (view->rank == 1 || view->strides[0] % kRowWidth == 0));
  });
}

/// Where an array's element starts. Later dimensions may be left out.
template <class Void, class... Indices>
NYBBLE_HD Void* address_of(const BasicTensorView<Void>& view, Indices... indices) {
  int dim = 0;
  int64_t offset = 0;
  ((offset += indices * view.strides[dim++]), ...);
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  return static_cast<Byte*>(view.data) + offset * size_of(view.dtype);
}

}  // namespace nybble::layers
