// A validated call of `linear`, in the form that planners and kernels take.
#pragma once

#include <cstdint>

#include "formats/layout.h"
#include "gemm/epilogue.h"
#include "nybble/linear.h"
#include "runtime/check.h"
#include "runtime/gpu.h"

namespace nybble::gemm {

/// Tensor cores take tokens eight at a time. A fragment is a tile's fp32 sums for that many.
inline constexpr int kMmaTokens = 8;
inline constexpr int kFragmentBytes = kTileRows * kMmaTokens * 4;

/// Whether copy engines can read rows of `bytes` each that start `stride_bytes` apart.
inline bool suits_copies(const void* data, int64_t stride_bytes, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 && stride_bytes % 16 == 0 &&
         stride_bytes >= bytes && stride_bytes < kCopyStrideLimit;
}

/// x as kernels see it: in the weight's order of columns, and followed by zeros.
struct Activations {
  Rows rows;
  int source_k = 0;                  ///< The columns of `rows`.
  int k = 0;                         ///< The weight's columns, as it is packed.
  const int32_t* columns = nullptr;  ///< If it is reordered, the column of x for each, or -1.
  bool is_direct = false;            ///< Whether copy engines can read it as it lies.

  const void* norm = nullptr;  ///< The weight of an `rms_norm` that the kernel is to apply.
  float epsilon = 0;

  /// Of a matrix that has been checked.
  static Activations of(const TensorView& x);

  /// The column of x that goes with a packed column, or -1 if it stands for zero.
  NYBBLE_HD int source(int col) const {
    return col >= k ? -1 : columns != nullptr ? columns[col] : col;
  }

  NYBBLE_HD uint16_t at(int64_t token, int source_col) const {
    return source_col < 0 ? 0 : *rows.at(token, source_col);
  }
};

/// What planners need to know of a weight.
struct WeightForm {
  Layout layout;  ///< An unquantized weight has 16 or 32 bits, and no params.
  int n = 0;
  int k = 0;
  bool is_direct = true;           ///< Whether copy engines can read it as it lies.
  bool suits_blas = false;         ///< Whether it is a matrix that cuBLASLt takes.
  bool has_long_epilogue = false;  ///< Whether it is the first of an int8 feed-forward layer.

  static constexpr WeightForm of(const WeightSpec& spec) {
    return {Layout::of(spec), static_cast<int>(spec.n), static_cast<int>(spec.k)};
  }
};

struct WeightOperand : WeightForm {
  const uint8_t* data = nullptr;
  DType dtype = DType::kBFloat16;
  Device device;

  // Of an unquantized weight, in elements.
  int64_t row_stride = 0;
  int64_t col_stride = 0;

  /// Of the x that kernels multiply it with.
  DType x_dtype() const {
    return !layout.takes_bytes()           ? dtype
           : layout.scheme == Scheme::kFp8 ? DType::kFloat8E4M3
                                           : DType::kInt8;
  }

  /// Whether sums `2j` and `2j + 1` come from rows `j` and `j + n / 2`.
  bool paired = false;

  /// In an unquantized weight, where the row behind a sum starts.
  template <class T>
  NYBBLE_HD const T* row(int sum) const {
    const int index = paired ? sum / 2 + sum % 2 * (n / 2) : sum;
    return reinterpret_cast<const T*>(data) + index * row_stride;
  }
};

struct Problem {
  int64_t m = 0;
  Activations x;
  WeightOperand weight;
  Epilogue epilogue;
  bool finds_scales = false;  ///< Whether x is to be quantized, each token with a scale of its own.

  /// The same problem for some of the tokens.
  Problem rows(int64_t first, int64_t count) const {
    Problem part = *this;
    part.m = count;
    for (Rows* rows : {&part.x.rows, &part.epilogue.out, &part.epilogue.bias,
                       &part.epilogue.residual, &part.epilogue.scaling.x.rows}) {
      *rows = rows->from(first);
    }
    return part;
  }
};

/// Checks a scale for `m` tokens.
XScale make_x_scale(const Checker& check, const char* name, const Scale& scale, int64_t m,
                    Device device);

/// Checks the weight.
WeightOperand make_weight(const LinearWeight& weight);

/// Checks `x` and the weight. The problem has no epilogue.
Problem make_product(const TensorView& x, const LinearWeight& weight);

/// Checks all arguments of `linear` but the tuning.
Problem make_problem(const TensorView& x, const LinearWeight& weight, const MutableTensorView& out,
                     const LinearOptions& options);

}  // namespace nybble::gemm
