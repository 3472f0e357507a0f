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

/// x as kernels see it: in the packed weight's order of columns, and followed by zeros.
struct Activations {
  Rows rows;
  int source_k = 0;                  ///< The columns of `rows`.
  int k = 0;                         ///< The packed weight's columns.
  const int32_t* columns = nullptr;  ///< If it is reordered, the column of x for each, or -1.

  /// The column of x that goes with a packed column, or -1 if it stands for zero.
  NYBBLE_HD int source(int col) const {
    return col >= k ? -1 : columns != nullptr ? columns[col] : col;
  }

  NYBBLE_HD uint16_t at(int64_t token, int source_col) const {
    return source_col < 0 ? 0 : *rows.at(token, source_col);
  }

  /// Whether copy engines can read it as it lies.
  bool is_direct() const {
    return columns == nullptr && reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 &&
           rows.stride % 8 == 0 && rows.stride >= k && rows.stride < int64_t{1} << 39;
  }
};

struct Problem {
  int64_t m = 0;
  DType dtype = DType::kBFloat16;
  Activations x;
  const uint8_t* weight = nullptr;
  Layout layout;
  Epilogue epilogue;

  /// The same problem for some of the tokens.
  Problem rows(int64_t first, int64_t count) const {
    Problem part = *this;
    part.m = count;
    for (Rows* rows :
         {&part.x.rows, &part.epilogue.out, &part.epilogue.bias, &part.epilogue.residual}) {
      if (rows->data != nullptr) rows->data = rows->at(first, 0);
    }
    return part;
  }
};

/// Checks `x` and the weight.
Activations make_activations(const TensorView& x, const Weight& weight);

/// Checks all arguments of `linear` but the tuning.
Problem make_problem(const TensorView& x, const Weight& weight, const MutableTensorView& out,
                     const LinearOptions& options);

}  // namespace nybble::gemm
