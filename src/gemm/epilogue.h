// What happens to finished fp32 sums, on every back end. LinearOptions says what it means.
#pragma once

#include <cmath>
#include <cstdint>

#include "nybble/linear.h"
#include "runtime/host_device.h"

namespace nybble::gemm {

NYBBLE_HD float times_sigmoid(float x, float argument) {
#ifdef __CUDA_ARCH__
  return __fdividef(x, 1 + __expf(-argument));
#else
  return x / (1 + std::exp(-argument));
#endif
}

/// Unlike `fmaxf`, this keeps NaN.
NYBBLE_HD float relu(float x) { return x < 0 ? 0 : x; }

/// Applies an activation to every `kStep`-th value.
template <int kStep, int kCount>
NYBBLE_HD void activate(Activation activation, float (&values)[kCount]) {
  const auto each = [&](const auto& function) {
    for (int i = 0; i < kCount; i += kStep) values[i] = function(values[i]);
  };
  switch (activation) {
    case Activation::kIdentity: return;
    case Activation::kRelu: return each([](float x) { return relu(x); });
    case Activation::kSilu: return each([](float x) { return times_sigmoid(x, x); });
    case Activation::kGelu:
      return each([](float x) { return 0.5F * x * (1 + erff(x * 0.70710678F)); });
    case Activation::kGeluTanh:
      // (1 + tanh(y)) / 2 is the sigmoid of 2y.
      return each(
          [](float x) { return times_sigmoid(x, x * (1.59576912F + 0.07135482F * x * x)); });
  }
}

/// A matrix of 16-bit values with contiguous rows.
struct Rows {
  uint16_t* data = nullptr;
  int64_t stride = 0;

  NYBBLE_HD uint16_t* at(int64_t row, int col) const { return data + row * stride + col; }
};

struct Epilogue {
  /// Sums are finished this many at a time.
  static constexpr int kWidth = 4;

  /// The values that go with kWidth sums, 16 bits each.
  struct Operands {
    uint64_t bias = 0;
    uint64_t residual = 0;
  };

  Rows out;
  Rows bias;
  Rows residual;
  int n = 0;
  bool vectors =
      false;           ///< Whether n, the strides and the addresses suit accesses of kWidth values.
  bool plain = false;  ///< `vectors`, with nothing but perhaps one row of bias.
  bool final_relu = false;
  Activation activation = Activation::kIdentity;
  Gate gate = Gate::kNone;
  ResidualOp residual_op = ResidualOp::kAdd;
  float clamp = 0;

  NYBBLE_HD bool has_operands() const { return bias.data != nullptr || residual.data != nullptr; }

#ifdef __CUDACC__
  /// What `store` writes if the epilogue is `plain`.
  template <class T>
  __device__ static uint64_t plain_results(const float (&sums)[kWidth], Operands operands) {
    const auto value = [&](int i) { return sums[i] + field<T>(operands.bias, i); };
    return T::pair(value(0), value(1)) | uint64_t{T::pair(value(2), value(3))} << 32;
  }
#endif

  /// Reads what one token's sums from `col` need. `col` is a multiple of kWidth, below n.
  /// `kPlain` promises `plain`, and leaves out the code for anything else.
  template <bool kPlain>
  NYBBLE_HD Operands load(int64_t token, int col) const {
    Operands operands;
    if (bias.data != nullptr) {
      if (kPlain || gate != Gate::kHalves) {
        operands.bias = read<kWidth, kPlain>(bias.at(token, col), n - col);
      } else {
        const uint64_t gates = read<2, false>(bias.at(token, col / 2), (n - col) / 2);
        const uint64_t ups = read<2, false>(bias.at(token, (n + col) / 2), (n - col) / 2);
        operands.bias =
            (gates & 0xffff) | (ups & 0xffff) << 16 | gates >> 16 << 32 | ups >> 16 << 48;
      }
    }
    if (!kPlain && residual.data != nullptr) {
      operands.residual = gate == Gate::kNone
                              ? read<kWidth, false>(residual.at(token, col), n - col)
                              : read<2, false>(residual.at(token, col / 2), (n - col) / 2);
    }
    return operands;
  }

  /// Finishes and stores those sums, as far as they exist.
  template <class T, bool kPlain>
  NYBBLE_HD void store(int64_t token, int col, const float (&sums)[kWidth],
                       Operands operands) const {
    float values[kWidth];
    for (int i = 0; i < kWidth; ++i) values[i] = sums[i] + field<T>(operands.bias, i);
    if constexpr (kPlain) {
      write<T, kWidth, true>(out.at(token, col), values, kWidth);
    } else if (gate == Gate::kNone) {
      activate<1>(activation, values);
      combine<T>(values, operands.residual);
      write<T, kWidth, false>(out.at(token, col), values, n - col);
    } else {
      activate<2>(activation, values);
      float products[] = {values[0] * values[1], values[2] * values[3]};
      combine<T>(products, operands.residual);
      write<T, 2, false>(out.at(token, col / 2), products, (n - col) / 2);
    }
  }

  /// Both steps, for any `col` that is a multiple of kWidth.
  template <class T>
  NYBBLE_HD void finish(int64_t token, int col, const float (&sums)[kWidth]) const {
    if (col >= n) return;
    if (__builtin_expect(plain, true))
      return store<T, true>(token, col, sums, load<true>(token, col));
    store<T, false>(token, col, sums, load<false>(token, col));
  }

  /// Calls `visit` with an address in each 32 bytes, or so, that `load` reads for a tile of 16
  /// sums.
  template <class Visit>
  NYBBLE_HD void for_each_operand(int64_t token, int col, const Visit& visit) const {
    if (bias.data != nullptr && gate != Gate::kHalves) visit(bias.at(token, col));
    if (residual.data != nullptr) visit(residual.at(token, gate == Gate::kNone ? col : col / 2));
  }

 private:
  template <class T>
  NYBBLE_HD static float field(uint64_t values, int index) {
    return T{static_cast<uint16_t>(values >> (16 * index))}.value();
  }

  template <class T, int kCount>
  NYBBLE_HD void combine(float (&values)[kCount], uint64_t residuals) const {
    for (int i = 0; i < kCount; ++i) {
      const float other = field<T>(residuals, i);
      float value = residual_op == ResidualOp::kMultiply ? values[i] * other : values[i] + other;
      if (final_relu) value = relu(value);
      values[i] = fabsf(value) > clamp ? copysignf(clamp, value) : value;
    }
  }

  template <int kCount>
  using Word = std::conditional_t<kCount == 4, uint64_t, uint32_t>;

  template <int kCount, bool kVectors>
  NYBBLE_HD uint64_t read(const uint16_t* source, int available) const {
#ifdef __CUDA_ARCH__
    if (kVectors || vectors) return *reinterpret_cast<const Word<kCount>*>(source);
#endif
    uint64_t values = 0;
    for (int i = 0; i < kCount; ++i) {
      if (i < available) values |= uint64_t{source[i]} << (16 * i);
    }
    return values;
  }

  template <class T, int kCount, bool kVectors>
  NYBBLE_HD void write(uint16_t* target, const float (&values)[kCount], int available) const {
#ifdef __CUDA_ARCH__
    if (vectors || kVectors) {
      Word<kCount> word = T::pair(values[0], values[1]);
      if constexpr (kCount == 4) word |= uint64_t{T::pair(values[2], values[3])} << 32;
      *reinterpret_cast<Word<kCount>*>(target) = word;
      return;
    }
#endif
    for (int i = 0; i < kCount; ++i) {
      if (i < available) target[i] = T::from(values[i]).bits;
    }
  }
};

}  // namespace nybble::gemm
