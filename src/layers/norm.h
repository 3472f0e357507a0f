// `rms_norm`, on either kind of device.
#pragma once

#include "device/team.h"
#include "layers/vector.h"
#include "ptx/global.h"
#include "runtime/check.h"

namespace nybble::layers {

NYBBLE_HD float inverse_rms(float squares, int count, float epsilon) {
  const float mean = squares / static_cast<float>(count) + epsilon;
#ifdef __CUDA_ARCH__
  return rsqrtf(mean);
#else
  return 1 / sqrtf(mean);
#endif
}

template <class Values, class... Added>
NYBBLE_HD void store_normed(void* target, int index, const Values& values, float factor,
                            const Values& weights, const Added&... added) {
  float results[std::tuple_size_v<typename Values::Elements>];
  for (int i = 0; i < std::ssize(results); ++i)
    results[i] = ((values[i] * factor * weights[i]) + ... + added[i]);
  Values::store(target, index, results);
}

/// Checks the arguments of `rms_norm`.
void check_norm(const Checker& check, const TensorView& x, const TensorView& weight, float epsilon,
                const TensorView& out);

inline void check_epsilon(const Checker& check, float epsilon) {
  check.that(epsilon >= 0 && std::isfinite(epsilon), "epsilon is ", epsilon,
             ", but must be finite and at least 0");
}

struct NormRows {
  TensorView x;
  const void* weight = nullptr;
  MutableTensorView out;
  float epsilon = 0;
  TensorView residual;  ///< With kAdds.
};

/// A team takes a row. A member holds its first few vectors, and reads any others twice.
template <class T, int kWidth, bool kAdds>
struct Norm : NormRows {
  static constexpr int kRegisters = kAdds ? 80 : 64;
  static constexpr int kHeld = sizeof(T) == 2 ? 4 : 2;
  using Values = Vector<T, kWidth>;

  template <class Team>
  NYBBLE_HD void prefetch(const Team& team, int64_t token) const {
    const int64_t col = int64_t{team.rank()} * 128 / sizeof(T);
    if (token == 0 && col < x.shape[1]) ptx::prefetch_l2(static_cast<const T*>(weight) + col);
  }

  template <class Team>
  NYBBLE_HD void operator()(const Team& team, int64_t token) const {
    const void* row = address_of(x, token);
    void* target = address_of(out, token);
    const int vectors = static_cast<int>(x.shape[1]) / kWidth;
    const auto own = [&](int turn) { return team.rank() + turn * team.size(); };
    const auto residual_at = [&](int index) {
      return kAdds ? Values::at(address_of(residual, token), index) : Values{};
    };
    Values residuals[kHeld];
    Values values[kHeld];
    Values weights[kHeld];
    for (int i = 0; i < kHeld; ++i) values[i] = Values::at(row, smaller(own(i), vectors - 1));
    for (int i = 0; i < kHeld; ++i) weights[i] = Values::at(weight, smaller(own(i), vectors - 1));
    for (int i = 0; i < kHeld; ++i) residuals[i] = residual_at(smaller(own(i), vectors - 1));

    float squares = 0;
    for (int i = 0; i < kHeld; ++i) squares += own(i) < vectors ? values[i].squares() : 0;
    NYBBLE_UNROLL_BY(1)
    for (int i = own(kHeld); i < vectors; i += team.size()) squares += Values::at(row, i).squares();
    const float factor = inverse_rms(team.reduce(squares, Plus{}), vectors * kWidth, epsilon);

    const auto store = [&](int index, const Values& x, const Values& scales, const Values& added) {
      kAdds ? store_normed(target, index, x, factor, scales, added)
            : store_normed(target, index, x, factor, scales);
    };
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (own(i) < vectors) store(own(i), values[i], weights[i], residuals[i]);
    }
    NYBBLE_UNROLL_BY(1)
    for (int i = own(kHeld); i < vectors; i += team.size())
      store(i, Values::at(row, i), Values::at(weight, i), residual_at(i));
  }
};

}  // namespace nybble::layers
