// What happens to finished sums, on every back end. LinearOptions says what it means.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/block.h"
#include "formats/quad.h"
#include "gemm/activation.h"
#include "gemm/scaling.h"
#include "nybble/linear.h"
#include "runtime/host_device.h"

namespace nybble::gemm {

/// In place of a number format: each operand has its own dtype, which is tested at run time.
struct AnyFormat;

/// Where sets of sums belong: kAcross sets for a token, a tile apart, then those for the next.
template <int kAcross_>
struct Places {
  static constexpr int kAcross = kAcross_;

  int64_t token = 0;
  int col = 0;  ///< A multiple of Epilogue::kWidth.
  int token_step = 0;

  /// A set exists if its token's distance from `token`, plus `lead`, is from 0 to `counts - 1`.
  int lead = 0;
  unsigned counts[kAcross] = {1};

  NYBBLE_HD int tokens_on(int set) const { return set / kAcross * token_step; }
  NYBBLE_HD int col_of(int set) const { return col + set % kAcross * kTileRows; }

  NYBBLE_HD bool exists(int set) const {
    // Registers cannot be indexed.
    return static_cast<unsigned>(lead + tokens_on(set)) <
           (set % kAcross == 0 ? counts[0] : counts[kAcross - 1]);
  }
};

struct Epilogue {
  /// Sums are finished in sets of this many adjacent ones.
  static constexpr int kWidth = 4;

  Rows out;
  Rows bias;
  Rows residual;
  int n = 0;

  /// Whether n, the strides and the addresses suit accesses of a whole set. With AnyFormat, also
  /// that there is no matrix of biases, whose code would be long.
  bool vectors = false;

  bool only_bias = false;  ///< Whether there is no step but, perhaps, one row of bias.
  bool plain = false;      ///< Both of those.
  bool final_relu = false;
  Activation activation = Activation::kIdentity;
  Gate gate = Gate::kNone;
  ResidualOp residual_op = ResidualOp::kAdd;
  float clamp = 0;

  // For 8-bit activations.
  Scaling scaling{};
  float out_factor = 1;  ///< Of an int8 result.

  NYBBLE_HD bool has_operands() const { return bias.data != nullptr || residual.data != nullptr; }

  /// With 8-bit activations, a single row is in `scaling` instead.
  bool has_bias_rows(bool takes_bytes) const {
    return takes_bytes ? bias.data != nullptr : bias.stride != 0;
  }

  // Steps that need only the values. The two of a gate are adjacent, and its results come first.

  template <int kSets>
  NYBBLE_HD void activate(float (&values)[kSets][kWidth]) const {
    with_activation(activation, [&](const auto& function) {
      update(values, 0, 2, function);
      if (gate == Gate::kNone) update(values, 1, 2, function);
    });
    if (gate == Gate::kNone) return;
    NYBBLE_UNROLL
    for (auto& four : values) {
      four[0] *= four[1];
      four[1] = four[2] * four[3];
    }
  }

  template <int kSets>
  NYBBLE_HD void bound(float (&values)[kSets][kWidth]) const {
    if (!final_relu && clamp == INFINITY) return;
    const float low = final_relu ? 0 : -clamp;
    update(values, 0, 1, [&](float x) { return bounded(x, low, clamp); });
  }

  template <int kSets>
  NYBBLE_HD void to_steps(float (&values)[kSets][kWidth]) const {
    update(values, 0, 1, [&](float x) { return x * out_factor; });
  }

  /// Finishes and stores sets of fp32 sums, which it overwrites.
  ///
  /// Each step runs over all the sets. That spares tests of the options, and lets loads overlap.
  /// `kVectors` promises `vectors`, which halves the code.
  template <class T, bool kVectors = false, int kSets, int kAcross>
  NYBBLE_HD void finish(float (&values)[kSets][kWidth], const Places<kAcross>& places) const {
    Pass<T, kVectors, kSets, kAcross> pass{*this, values, places};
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
    finish<T>(values, Places<1>{token, col});
  }

  /// As `finish`, for the sums of 8-bit products. `Scaling::apply` takes the last two arguments.
  template <bool kVectors, class Sum, int kSets, int kAcross, class... Scales>
  NYBBLE_HD void finish_scaled(const Sum (&sums)[kSets][kWidth], const Places<kAcross>& places,
                               const Scales&... scales) const {
    float values[kSets][kWidth];
    const auto convert = [&](const auto& function) {
      NYBBLE_UNROLL
      for (int i = 0; i < kSets * kWidth; ++i)
        values[i / kWidth][i % kWidth] = function(sums[i / kWidth][i % kWidth]);
    };
    if (std::is_integral_v<Sum> && out.dtype == DType::kInt32) {
      convert([](Sum sum) { return std::bit_cast<float>(sum); });
      return Pass<Float32, kVectors, kSets, kAcross>{*this, values, places}.only_store();
    }
    convert([](Sum sum) { return static_cast<float>(sum); });
    scaling.apply(values, scales...);
    finish<AnyFormat, kVectors>(values, places);
  }

  template <class Sum>
  NYBBLE_HD void finish_scaled(int64_t token, int col, const Sum (&sums)[kWidth]) const {
    if (col < n) finish_scaled(token, col, sums, scaling.columns(col), scaling.x.varying(token));
  }

  template <class Sum>
  NYBBLE_HD void finish_scaled(int64_t token, int col, const Sum (&sums)[kWidth],
                               const Scaling::Columns& columns, float varying) const {
    finish_scaled<false, Sum, 1>(
        {{sums[0], sums[1], sums[2], sums[3]}}, Places<1>{token, col},
        [&](int /*set*/) { return columns; }, [&](int /*set*/, int /*i*/) { return varying; });
  }

  /// Calls `visit` with an address in each 32 bytes, or so, that go with a tile of 16 sums.
  template <class Visit>
  NYBBLE_HD void for_each_operand(int64_t token, int col, const Visit& visit) const {
    if (bias.data != nullptr && gate != Gate::kHalves) visit(bias.address(token, col));
    if (residual.data != nullptr)
      visit(residual.address(token, gate == Gate::kNone ? col : col / 2));
  }

 private:
  template <class T, bool kOnlyVectors, int kSets, int kAcross>
  struct Pass;

  template <int kSets, class Function>
  NYBBLE_HD static void update(float (&values)[kSets][kWidth], int first, int step,
                               const Function& function) {
    NYBBLE_UNROLL
    for (auto& four : values) {
      NYBBLE_UNROLL
      for (int i = first; i < kWidth; i += step) four[i] = function(four[i]);
    }
  }
};

// A matrix has kCount values for each set: two if it is half as wide as the sums.
template <class T, bool kOnlyVectors, int kSets, int kAcross>
struct Epilogue::Pass {
  static constexpr bool kAny = std::is_same_v<T, AnyFormat>;

  const Epilogue& options;
  float (&values)[kSets][kWidth];
  const Places<kAcross>& places;

  NYBBLE_HD void plain() {
    if constexpr (!kAny) {
      if (options.bias.data != nullptr) add_bias_row();
    }
    store<kWidth, true>();
  }

  NYBBLE_HD void only_store() {
    with_vectors([&]<bool kVectors>() { store<kWidth, kVectors>(); });
  }

  NYBBLE_HD void all() {
    const bool gated = options.gate != Gate::kNone;
    if constexpr (!kAny || !kOnlyVectors) {
      if (options.bias.data != nullptr)
        with_vectors([&]<bool kVectors>() { add_bias<kVectors>(); });
    }
    options.activate(values);
    if (options.residual.data != nullptr) {
      with_vectors([&]<bool kVectors>() {
        gated ? add_residual<2, kVectors>() : add_residual<kWidth, kVectors>();
      });
    }
    options.bound(values);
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
  NYBBLE_HD static void with_format(const Rows& rows, const Function& function) {
    if constexpr (kAny) {
      dispatch_float(rows.dtype, function);
    } else {
      function.template operator()<T>();
    }
  }

  template <int kCount, class U, class Function>
  NYBBLE_HD void combine(const Quad<U> (&operands)[kSets], const Function& function) {
    NYBBLE_UNROLL
    for (int i = 0; i < kSets * kCount; ++i) {
      float& value = values[i / kCount][i % kCount];
      value = function(value, operands[i / kCount][i % kCount]);
    }
  }

  // Calls `function(set, address, how many values are there)`.
  template <int kCount, class U, class Function>
  NYBBLE_HD void for_each_address(const Rows& rows, int first_col, const Function& function) const {
    constexpr int kShift = kCount == 2 ? 1 : 0;
    U* first = rows.at<U>(places.token, first_col + (places.col >> kShift));
    const int64_t step = rows.stride * places.token_step;
    NYBBLE_UNROLL
    for (int set = 0; set < kSets; ++set) {
      if (set > 0 && set % kAcross == 0) first = ptx::opaque(first + step);
      function(set, first + (set % kAcross * kTileRows >> kShift),
               (options.n - places.col_of(set)) >> kShift);
    }
  }

  template <int kCount, bool kVectors, class U>
  NYBBLE_HD void load(Quad<U> (&operands)[kSets], const Rows& rows, int first_col = 0) const {
    for_each_address<kCount, U>(rows, first_col, [&](int set, const U* source, int available) {
      operands[set] =
          Quad<U>::template read<kCount, kVectors>(source, available, places.exists(set));
    });
  }

  NYBBLE_HD void add_bias_row() {
    Quad<T> biases[kSets];
    NYBBLE_UNROLL
    for (int set = 0; set < kSets; ++set) {
      const int col = places.col_of(set);
      biases[set] = set >= kAcross ? biases[set % kAcross]
                                   : Quad<T>::template read<kWidth, true>(
                                         options.bias.at<T>(0, col), kWidth, col < options.n);
    }
    combine<kWidth>(biases, [](float x, float bias) { return x + bias; });
  }

  template <bool kVectors>
  NYBBLE_HD void add_bias() {
    with_format(options.bias, [&]<class U>() {
      Quad<U> biases[kSets];
      if (options.gate == Gate::kHalves) {
        Quad<U> ups[kSets];
        load<2, kVectors>(biases, options.bias);
        load<2, kVectors>(ups, options.bias, options.n / 2);
        NYBBLE_UNROLL
        for (int set = 0; set < kSets; ++set)
          biases[set] = Quad<U>::interleave(biases[set], ups[set]);
      } else {
        load<kWidth, kVectors>(biases, options.bias);
      }
      combine<kWidth>(biases, [](float x, float bias) { return x + bias; });
    });
  }

  template <int kCount, bool kVectors>
  NYBBLE_HD void add_residual() {
    with_format(options.residual, [&]<class U>() {
      Quad<U> residuals[kSets];
      load<kCount, kVectors>(residuals, options.residual);
      const bool multiplies = options.residual_op == ResidualOp::kMultiply;
      combine<kCount>(residuals, [&](float x, float residual) {
        return multiplies ? x * residual : x + residual;
      });
    });
  }

  template <int kCount, bool kVectors, class U>
  NYBBLE_HD void store_as() const {
    for_each_address<kCount, U>(options.out, 0, [&](int set, U* target, int available) {
      Quad<U>::from(values[set])
          .template write<kCount, kVectors>(target, available, places.exists(set));
    });
  }

  template <int kCount, bool kVectors>
  NYBBLE_HD void store() {
    if constexpr (kAny) {
      if (options.out.dtype == DType::kInt8) {
        options.to_steps(values);
        return store_as<kCount, kVectors, Int8>();
      }
    }
    with_format(options.out, [&]<class U>() { store_as<kCount, kVectors, U>(); });
  }
};

}  // namespace nybble::gemm
