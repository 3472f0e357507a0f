// A validated call of `linear`, in the form that planners and kernels take.
#pragma once

#include <cstdint>

#include "formats/layout.h"
#include "gemm/epilogue.h"
#include "nybble/linear.h"

namespace nybble::gemm {

/// Tensor cores take tokens eight at a time. A fragment is a tile's fp32 sums for that many.
inline constexpr int kMmaTokens = 8;
inline constexpr int kFragmentBytes = kTileRows * kMmaTokens * 4;

/// Whether copy engines can read rows of `bytes` each that start `stride_bytes` apart.
inline bool suits_copies(const void* data, int64_t stride_bytes, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 && stride_bytes % 16 == 0 &&
         stride_bytes >= bytes && stride_bytes < int64_t{1} << 40;
}

/// x as kernels see it: in the weight's order of columns, and followed by zeros.
struct Activations {
  Rows rows;
  int source_k = 0;                  ///< The columns of `rows`.
  int k = 0;                         ///< The weight's columns, as it is packed.
  const int32_t* columns = nullptr;  ///< If it is reordered, the column of x for each, or -1.
  bool is_direct = false;            ///< Whether copy engines can read it as it lies.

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
  bool is_direct = true;    ///< Whether copy engines can read it as it lies.
  bool suits_blas = false;  ///< Whether it is a matrix that cuBLASLt takes.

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

  /// The same problem for some of the tokens.
  Problem rows(int64_t first, int64_t count) const {
    Problem part = *this;
    part.m = count;
    for (Rows* rows :
         {&part.x.rows, &part.epilogue.out, &part.epilogue.bias, &part.epilogue.residual}) {
      if (rows->data != nullptr) rows->data = rows->at<char>(first * size_of(weight.dtype), 0);
    }
    return part;
  }
};

/// Checks the weight.
WeightOperand make_weight(const LinearWeight& weight);

/// Checks `x` and the weight. The problem has no epilogue.
Problem make_product(const TensorView& x, const LinearWeight& weight);

/// Checks all arguments of `linear` but the tuning.
Problem make_problem(const TensorView& x, const LinearWeight& weight, const MutableTensorView& out,
                     const LinearOptions& options);

}  // namespace nybble::gemm
