// `rms_norm`, on either kind of device.
#pragma once

#include "layers/vector.h"
#include "ptx/global.h"
#include "runtime/check.h"
#include "runtime/team.h"

namespace nybble::layers {

NYBBLE_HD float inverse_rms(float squares, int count, float epsilon) {
  const float mean = squares / static_cast<float>(count) + epsilon;
#ifdef __CUDA_ARCH__
  return rsqrtf(mean);
#else
  return 1 / sqrtf(mean);
#endif
}

inline void check_epsilon(const Checker& check, float epsilon) {
  check.that(epsilon >= 0 && std::isfinite(epsilon), "epsilon is ", epsilon,
             ", but must be finite and at least 0");
}

/// Several teams may share a row. All of them add up its squares, and each writes a part.
struct NormRows {
  TensorView x;
  const void* weight = nullptr;
  MutableTensorView out;
  float epsilon = 0;
  Divisor parts;
};

template <class T, int kWidth>
struct Norm : NormRows {
  // A block of 128 threads then fits beside two of `linear`'s decode kernel.
  static constexpr int kRegisters = sizeof(T) == 2 ? 32 : 64;
  static constexpr int kScratchWords = 0;
  using Values = Vector<T, kWidth>;

  template <class Team>
  NYBBLE_HD void prefetch(const Team& team, int64_t index) const {
    ptx::prefetch_l2(static_cast<const Values*>(weight) + first_vector(team, index));
  }

  template <class Team>
  NYBBLE_HD void operator()(const Team& team, int64_t index) const {
    const int token = static_cast<int>(index) / parts;
    const void* row = address_of(x, token);
    const int first = first_vector(team, index);
    Values weights = Values::at(weight, first);
    float squares = 0;
    NYBBLE_UNROLL_BY(4)
    for (int i = team.rank(); i < vectors(); i += team.size())
      squares += Values::at(row, i).squares();
    const float factor = inverse_rms(team.reduce(squares, Plus{}), vectors() * kWidth, epsilon);

    NYBBLE_UNROLL_BY(1)
    for (int i = own_vector(team, index); i < vectors(); i += parts.value() * team.size()) {
      if (i != first) weights = Values::at(weight, i);
      const Values values = Values::at(row, i);
      float results[kWidth];
      for (int j = 0; j < kWidth; ++j) results[j] = values[j] * factor * weights[j];
      Values::store(address_of(out, token), i, results);
    }
  }

 private:
  NYBBLE_HD int vectors() const { return static_cast<int>(x.shape[1]) / kWidth; }

  template <class Team>
  NYBBLE_HD int own_vector(const Team& team, int64_t index) const {
    return static_cast<int>(index) % parts * team.size() + team.rank();
  }

  template <class Team>
  NYBBLE_HD int first_vector(const Team& team, int64_t index) const {
    return smaller(own_vector(team, index), vectors() - 1);
  }
};

}  // namespace nybble::layers
