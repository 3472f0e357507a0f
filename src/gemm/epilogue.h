// What happens to finished fp32 sums, on every back end. LinearOptions says what it means.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/quad.h"
#include "gemm/activation.h"
#include "nybble/linear.h"
#include "runtime/host_device.h"

namespace nybble::gemm {

/// A matrix with contiguous rows.
struct Rows {
  void* data = nullptr;
  int64_t stride = 0;

  template <class T = uint16_t>
  NYBBLE_HD T* at(int64_t row, int col) const {
    return static_cast<T*>(data) + row * stride + col;
  }
};

struct Epilogue {
  /// Sums are finished in sets of this many adjacent ones.
  static constexpr int kWidth = 4;

  /// Where a set belongs. One that does not exist names a place that does, so that loads need no
  /// branch.
  struct Place {
    int token = 0;
    int col = 0;  ///< A multiple of kWidth.
    bool exists = true;
  };

  Rows out;
  Rows bias;
  Rows residual;
  int n = 0;
  bool vectors = false;  ///< Whether n, the strides and the addresses suit accesses of a whole set.
  bool only_bias = false;  ///< Whether there is no step but, perhaps, one row of bias.
  bool plain = false;      ///< Both of those.
  bool final_relu = false;
  Activation activation = Activation::kIdentity;
  Gate gate = Gate::kNone;
  ResidualOp residual_op = ResidualOp::kAdd;
  float clamp = 0;

  NYBBLE_HD bool has_operands() const { return bias.data != nullptr || residual.data != nullptr; }

  /// Finishes and stores sets of sums, which it overwrites. `place(set)` gives a set's Place.
  ///
  /// Each step runs over all the sets. That spares tests of the options, and lets loads overlap.
  /// `kVectors` promises `vectors`, which halves the code.
  template <class T, bool kVectors = false, int kSets, class Locate>
  NYBBLE_HD void finish(float (&values)[kSets][kWidth], const Locate& place) const {
    Pass<T, kVectors, kSets, Locate> pass{*this, values, place};
#ifdef __CUDA_ARCH__
    if (__builtin_expect(plain, true)) return pass.plain();
#endif
    pass.all();
  }

  /// The same for one set, at any `col` that is a multiple of kWidth.
  template <class T>
  NYBBLE_HD void finish(int64_t token, int col, const float (&sums)[kWidth]) const {
    if (col >= n) return;
    float values[1][kWidth] = {{sums[0], sums[1], sums[2], sums[3]}};
    finish<T>(values, [&](int /*set*/) { return Place{static_cast<int>(token), col}; });
  }

  /// Calls `visit` with an address in each 32 bytes, or so, that go with a tile of 16 sums.
  template <class Visit>
  NYBBLE_HD void for_each_operand(int64_t token, int col, const Visit& visit) const {
    if (bias.data != nullptr && gate != Gate::kHalves) visit(bias.at(token, col));
    if (residual.data != nullptr) visit(residual.at(token, gate == Gate::kNone ? col : col / 2));
  }

 private:
  template <class T, bool kOnlyVectors, int kSets, class Locate>
  struct Pass;
};

template <class T, bool kOnlyVectors, int kSets, class Locate>
struct Epilogue::Pass {
  const Epilogue& options;
  float (&values)[kSets][kWidth];
  const Locate& place;
  Quad<T> operands[kSets] = {};

  NYBBLE_HD void plain() {
    if (options.bias.data != nullptr) {
      load<kWidth, true>({options.bias.data, 0});
      update(0, 1, [](float x, float bias) { return x + bias; });
    }
    store<kWidth, true>();
  }

  NYBBLE_HD void all() {
    const bool gated = options.gate != Gate::kNone;
    if (options.bias.data != nullptr) {
      with_vectors([&]<bool kVectors>() {
        options.gate == Gate::kHalves ? load_halves<kVectors>()
                                      : load<kWidth, kVectors>(options.bias);
      });
      update(0, 1, [](float x, float bias) { return x + bias; });
    }
    if (options.residual.data != nullptr) {
      with_vectors([&]<bool kVectors>() {
        gated ? load<2, kVectors>(options.residual) : load<kWidth, kVectors>(options.residual);
      });
    }
    with_activation(options.activation, [&](const auto& function) {
      const auto apply = [&](float x, float /*operand*/) { return function(x); };
      update(0, 2, apply);
      if (!gated) update(1, 2, apply);
    });
    if (gated) {
      for_each_set([&](int set, Place /*at*/) {
        values[set][0] *= values[set][1];
        values[set][1] = values[set][2] * values[set][3];
      });
    }
    if (options.residual_op == ResidualOp::kMultiply) {
      update(0, 1, [](float x, float residual) { return x * residual; });
    } else if (options.residual.data != nullptr) {
      update(0, 1, [](float x, float residual) { return x + residual; });
    }
    if (options.final_relu || options.clamp < INFINITY) {
      const float low = options.final_relu ? 0 : -options.clamp;
      update(0, 1, [&](float x, float /*operand*/) { return bounded(x, low, options.clamp); });
    }
    with_vectors(
        [&]<bool kVectors>() { gated ? store<2, kVectors>() : store<kWidth, kVectors>(); });
  }

 private:
  template <class Function>
  NYBBLE_HD void with_vectors(const Function& function) const {
#ifdef __CUDA_ARCH__
    if (kOnlyVectors || options.vectors) return function.template operator()<true>();
#endif
    function.template operator()<false>();
  }

  template <class Function>
  NYBBLE_HD void for_each_set(const Function& function) const {
    NYBBLE_UNROLL
    for (int set = 0; set < kSets; ++set) function(set, place(set));
  }

  template <class Function>
  NYBBLE_HD void update(int first, int step, const Function& function) {
    for_each_set([&](int set, Place /*at*/) {
      NYBBLE_UNROLL
      for (int i = first; i < kWidth; i += step)
        values[set][i] = function(values[set][i], operands[set][i]);
    });
  }

  // A matrix has kCount values for each set: two if it is half as wide as the sums.
  template <int kCount>
  NYBBLE_HD static int narrowed(int cols) {
    return cols >> (kCount == 2 ? 1 : 0);
  }

  template <int kCount, bool kVectors>
  NYBBLE_HD Quad<T> read(const Rows& rows, Place at, int first_col = 0) const {
    return Quad<T>::template read<kCount, kVectors>(
        rows.at<T>(at.token, first_col + narrowed<kCount>(at.col)),
        narrowed<kCount>(options.n - at.col));
  }

  template <int kCount, bool kVectors>
  NYBBLE_HD void load(const Rows& rows) {
    for_each_set([&](int set, Place at) { operands[set] = read<kCount, kVectors>(rows, at); });
  }

  template <bool kVectors>
  NYBBLE_HD void load_halves() {
    for_each_set([&](int set, Place at) {
      operands[set] = Quad<T>::interleave(read<2, kVectors>(options.bias, at),
                                          read<2, kVectors>(options.bias, at, options.n / 2));
    });
  }

  template <int kCount, bool kVectors>
  NYBBLE_HD void store() const {
    for_each_set([&](int set, Place at) {
      const Quad<T> results = Quad<T>::from(values[set]);
      T* target = options.out.template at<T>(at.token, narrowed<kCount>(at.col));
      if (at.exists)
        results.template write<kCount, kVectors>(target, narrowed<kCount>(options.n - at.col));
    });
  }
};

}  // namespace nybble::gemm
