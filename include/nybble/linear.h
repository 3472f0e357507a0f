#pragma once

#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "nybble/tensor.h"
#include "nybble/weight.h"

namespace nybble {

/// The most rows that `x` may have.
inline constexpr int64_t kMaxTokens = (int64_t{1} << 31) - 1;

enum class Activation { kIdentity, kRelu, kSilu, kGelu, kGeluTanh };

/// Where a gated layer's weight has the gate and the up row of output `j`.
enum class Gate {
  kNone,
  kInterleaved,  ///< Rows `2j` and `2j + 1`.
  kHalves,       ///< Rows `j` and `j + n / 2`. The weight must have `WeightSpec::paired`.
};

enum class ResidualOp { kAdd, kMultiply };

/// Choices that change a result by rounding at most.
struct LinearTuning {
  int plan = -1;    ///< An index into `linear_plans`. By default, the plan of least estimated cost.
  int max_sms = 0;  ///< The most SMs to occupy. By default, all.
};

/// What follows the product, in this order and all in fp32.
struct LinearOptions {
  std::optional<TensorView> bias{};  ///< `[n]` or `[m, n]`.
  Activation activation = Activation::kIdentity;
  Gate gate = Gate::kNone;  ///< Makes the result `activation(gate) * up`, with `n / 2` columns.
  std::optional<TensorView> residual{};  ///< Shaped like `out`. It may be `out` itself.
  ResidualOp residual_op = ResidualOp::kAdd;
  bool final_relu = false;
  float clamp = std::numeric_limits<float>::infinity();  ///< Bounds magnitudes. NaN stays NaN.

  LinearTuning tuning{};

  /// Scratch memory: a uint8 vector, aligned to 16, that may hold anything. With less than
  /// `linear_workspace_bytes` the call is slower and still right.
  std::optional<MutableTensorView> workspace{};
};

/// `out = x @ weight.T` and what `options` adds, summed in fp32 and rounded once.
///
/// `x` is `[m, k]` and `out` is `[m, n]`. Every matrix has contiguous rows at any distance, and the
/// weight's dtype and device. `out` overlaps no input. The call allocates nothing and does not wait
/// for `stream`.
void linear(const TensorView& x, const Weight& weight, const MutableTensorView& out,
            const LinearOptions& options = {}, Stream stream = nullptr);

/// The workspace that `linear` can use for these operands: at most 32 MB. It is 0 unless the weight
/// is reordered or the rows of `x` are not aligned to 16 bytes.
int64_t linear_workspace_bytes(const TensorView& x, const Weight& weight);

/// Describes the plans that `linear` has for `m` tokens, its own choice first.
std::vector<std::string> linear_plans(int64_t m, const Weight& weight, int max_sms = 0);

}  // namespace nybble
