// From the sums of 8-bit products to real values: the epilogue's first step.
#pragma once

#include "gemm/rows.h"
#include "numbers/narrow.h"

namespace nybble::gemm {

/// What a stored 1 is worth in each row of x: `factor`, times what `rows` has, if it has data.
struct XScale {
  Rows rows{.dtype = DType::kFloat32};
  float factor = 1;

  NYBBLE_HD bool varies() const { return rows.data != nullptr; }
  NYBBLE_HD float varying(int64_t token) const { return varies() ? *rows.at<float>(token, 0) : 1; }
};

struct Scaling {
  /// What four adjacent sums are multiplied by, and what is then added.
  struct Columns {
    alignas(16) float scales[4];
    alignas(16) float biases[4];
  };

  XScale x;
  float factor = 1;  ///< For all sums: that of `x`, unless a caller has folded more into it.
  const float* weight_scales = nullptr;  ///< For each sum, unless the sums have them already.
  Rows bias;                             ///< If it is one row.
  int n = 0;
  bool halves = false;  ///< Whether sums `2j` and `2j + 1` have biases `j` and `j + n / 2`.

  /// Whether the scaled sums count steps of the size below, and are rounded to int8 before the
  /// bias.
  bool rounds = false;
  float step = 0;

  /// A sum that does not exist gets the last one's. No branch comes between the loads.
  NYBBLE_HD Columns columns(int first) const {
    Columns four{{1, 1, 1, 1}, {}};
    const auto col = [&](int i) { return smaller(first + i, n - 1); };
    if (weight_scales != nullptr) {
      for (int i = 0; i < 4; ++i) four.scales[i] = weight_scales[col(i)];
    }
    if (bias.data != nullptr) {
      dispatch_float(bias.dtype, [&]<class T>() {
        for (int i = 0; i < 4; ++i)
          four.biases[i] = bias.at<T>(0, halves ? col(i) / 2 + i % 2 * (n / 2) : col(i))->value();
      });
    }
    for (float& scale : four.scales) scale *= factor;
    return four;
  }

  /// Calls `visit` with an address in each 32 bytes that go with a token and a tile of 16 sums.
  template <class Visit>
  NYBBLE_HD void for_each_operand(int token, int first, const Visit& visit) const {
    if (x.varies()) visit(x.rows.address(token, 0));
    for (const int col : {first, smaller(first + 8, n - 1)}) {
      if (weight_scales != nullptr) visit(reinterpret_cast<const char*>(weight_scales + col));
      if (bias.data != nullptr && !halves) visit(bias.address(0, col));
    }
  }

  /// `columns(set)` gives a set's Columns, and `varying(set, i)` a sum's `XScale::varying`.
  template <int kSets, class ColumnsOf, class VaryingOf>
  NYBBLE_HD void apply(float (&values)[kSets][4], const ColumnsOf& columns,
                       const VaryingOf& varying) const {
    const auto update = [&](const auto& function) {
      NYBBLE_UNROLL
      for (int set = 0; set < kSets; ++set) {
        NYBBLE_UNROLL
        for (int i = 0; i < 4; ++i) values[set][i] = function(values[set][i], set, i);
      }
    };
    if (x.varies()) update([&](float sum, int set, int i) { return sum * varying(set, i); });
    if (!rounds) {
      return update([&](float sum, int set, int i) {
        return fmaf(sum, columns(set).scales[i], columns(set).biases[i]);
      });
    }
    update([&](float sum, int set, int i) {
      return fmaf(Int8::rounded(sum * columns(set).scales[i]), step, columns(set).biases[i]);
    });
  }
};

}  // namespace nybble::gemm
