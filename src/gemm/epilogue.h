// What happens to finished fp32 sums, on every back end. LinearOptions says what it means.
#pragma once

#include <cmath>
#include <cstdint>

#include "gemm/activation.h"
#include "nybble/linear.h"
#include "runtime/host_device.h"

namespace nybble::gemm {

/// A matrix of 16-bit values with contiguous rows.
struct Rows {
  uint16_t* data = nullptr;
  int64_t stride = 0;

  NYBBLE_HD uint16_t* at(int64_t row, int col) const { return data + row * stride + col; }
};

struct Epilogue {
  /// Sums are finished this many at a time.
  static constexpr int kWidth = 4;

  /// Where kWidth sums belong. `col` is a multiple of kWidth.
  struct Place {
    int token = 0;
    int col = 0;
    bool exists =
        true;  ///< If not, the rest names a place that does, so that loads need no branch.
  };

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
  // A `plain` epilogue takes just these two steps.
  __device__ uint64_t plain_bias(int col) const {
    return bias.data != nullptr ? read<kWidth, true>(bias.data + col, kWidth) : 0;
  }

  template <class T>
  __device__ static uint64_t plain_results(const float (&sums)[kWidth], uint64_t biases) {
    const auto value = [&](int i) { return sums[i] + field<T>(biases, i); };
    return T::pair(value(0), value(1)) | uint64_t{T::pair(value(2), value(3))} << 32;
  }
#endif

  // The steps below take several sets of sums at once. That spares tests of the options, and lets
  // the loads and arithmetic of the sets overlap. `kVectors` promises `vectors`.

  template <bool kVectors, int kSets>
  NYBBLE_HD void load(Operands (&operands)[kSets], const Place (&places)[kSets]) const {
    const auto each = [&](const auto& function) {
      NYBBLE_UNROLL
      for (int set = 0; set < kSets; ++set)
        function(operands[set], places[set].token, places[set].col);
    };
    if (bias.data != nullptr && gate != Gate::kHalves) {
      each([&](Operands& to, int64_t token, int col) {
        to.bias = read<kWidth, kVectors>(bias.at(token, col), n - col);
      });
    } else if (bias.data != nullptr) {
      each([&](Operands& to, int64_t token, int col) {
        const uint64_t gates = read<2, kVectors>(bias.at(token, col / 2), (n - col) / 2);
        const uint64_t ups = read<2, kVectors>(bias.at(token, (n + col) / 2), (n - col) / 2);
        to.bias = (gates & 0xffff) | (ups & 0xffff) << 16 | gates >> 16 << 32 | ups >> 16 << 48;
      });
    }
    if (residual.data != nullptr && gate == Gate::kNone) {
      each([&](Operands& to, int64_t token, int col) {
        to.residual = read<kWidth, kVectors>(residual.at(token, col), n - col);
      });
    } else if (residual.data != nullptr) {
      each([&](Operands& to, int64_t token, int col) {
        to.residual = read<2, kVectors>(residual.at(token, col / 2), (n - col) / 2);
      });
    }
  }

  /// Turns sums into results. A gate leaves two of each four.
  template <class T, int kSets>
  NYBBLE_HD void compute(float (&values)[kSets][kWidth], const Operands (&operands)[kSets]) const {
    const auto each = [&](int first, int step, const auto& function) {
      NYBBLE_UNROLL
      for (int set = 0; set < kSets; ++set) {
        NYBBLE_UNROLL
        for (int i = first; i < kWidth; i += step)
          values[set][i] = function(values[set][i], set, i);
      }
    };
    if (bias.data != nullptr)
      each(0, 1, [&](float x, int set, int i) { return x + field<T>(operands[set].bias, i); });
    with_activation(activation, [&](const auto& function) {
      const auto apply = [&](float x, int /*set*/, int /*i*/) { return function(x); };
      each(0, 2, apply);
      if (gate == Gate::kNone) each(1, 2, apply);
    });
    if (gate != Gate::kNone) {
      each(0, 1, [&](float x, int set, int i) {
        return i < 2 ? values[set][2 * i % kWidth] * values[set][(2 * i + 1) % kWidth] : x;
      });
    }
    if (residual_op == ResidualOp::kMultiply) {
      each(0, 1, [&](float x, int set, int i) { return x * field<T>(operands[set].residual, i); });
    } else if (residual.data != nullptr) {
      each(0, 1, [&](float x, int set, int i) { return x + field<T>(operands[set].residual, i); });
    }
    if (final_relu) each(0, 1, [](float x, int /*set*/, int /*i*/) { return relu(x); });
    if (clamp < INFINITY) {
      each(0, 1, [&](float x, int /*set*/, int /*i*/) {
        return fabsf(x) > clamp ? copysignf(clamp, x) : x;
      });
    }
  }

  /// Stores the results for the places that exist.
  template <class T, bool kVectors, int kSets>
  NYBBLE_HD void store(const float (&results)[kSets][kWidth], const Place (&places)[kSets]) const {
    const auto each = [&](const auto& function) {
      NYBBLE_UNROLL
      for (int set = 0; set < kSets; ++set) {
        if (places[set].exists) function(results[set], places[set].token, places[set].col);
      }
    };
    if (gate == Gate::kNone) {
      each([&](const auto& from, int64_t token, int col) {
        write<T, kWidth, kVectors>(out.at(token, col), from, n - col);
      });
    } else {
      each([&](const auto& from, int64_t token, int col) {
        write<T, 2, kVectors>(out.at(token, col / 2), from, (n - col) / 2);
      });
    }
  }

  /// All three steps, for any `col` that is a multiple of kWidth.
  template <class T>
  NYBBLE_HD void finish(int64_t token, int col, const float (&sums)[kWidth]) const {
    if (col >= n) return;
#ifdef __CUDA_ARCH__
    if (__builtin_expect(plain, true)) {
      *reinterpret_cast<uint64_t*>(out.at(token, col)) = plain_results<T>(sums, plain_bias(col));
      return;
    }
#endif
    float values[1][kWidth] = {{sums[0], sums[1], sums[2], sums[3]}};
    const Place places[] = {{static_cast<int>(token), col}};
    Operands operands[1];
    load<false>(operands, places);
    compute<T>(values, operands);
    store<T, false>(values, places);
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
  NYBBLE_HD void write(uint16_t* target, const float (&values)[kWidth], int available) const {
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
