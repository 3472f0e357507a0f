#pragma once

#include <limits>
#include <optional>
#include <string>
#include <variant>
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
  kHalves,       ///< Rows `j` and `j + n / 2`. A packed weight must be `WeightSpec::paired`.
};

enum class ResidualOp { kAdd, kMultiply };

/// A packed weight, or an unquantized `[n, k]` one in fp16, bf16 or fp32, with any strides.
using LinearWeight = std::variant<Weight, TensorView>;

/// Choices that change a result by rounding at most.
struct LinearTuning {
  int plan = -1;    ///< An index into `linear_plans`. By default, the plan of least estimated cost.
  int max_sms = 0;  ///< The most SMs to occupy. By default, all.

  /// Keeps to plans in which a row's bits do not depend on the other rows, or on how many there
  /// are.
  bool batch_invariant = false;
};

/// Makes `linear` apply `rms_norm` to x first. For a few tokens, Hopper does so in the same launch.
struct InputNorm {
  TensorView weight;
  float epsilon = 1e-6F;
  MutableTensorView
      scratch;  ///< Like x, and aligned at least as well. It may get the norm's result.
};

/// What follows the product, in this order and all in fp32. With 8-bit activations, `bias` and
/// `residual` may each be fp16, bf16 or fp32.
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
  /// `linear_workspace_bytes` the call takes a slower plan, and is still right. But x that is to be
  /// quantized, or 8-bit x that is not aligned to 16 or meets an act-order weight, needs some.
  std::optional<MutableTensorView> workspace{};

  /// For 8-bit activations: what a stored 1 is worth, as one value or `[m]`. 8-bit `x` needs it.
  /// Other `x` is quantized with it or, without it, as by `quantize_activations`.
  std::optional<Scale> x_scale{};

  /// For an int8 `out`, which needs it: what a stored 1 is worth.
  std::optional<float> out_scale{};

  std::optional<InputNorm> norm{};
};

/// `out = x @ weight.T` and what `options` adds, summed in fp32 and rounded once.
///
/// `x` is `[m, k]` and `out` is `[m, n]`. All but the weight have contiguous rows at any distance,
/// and the weight's dtype and device. `out` overlaps no input. The call allocates nothing and does
/// not wait for `stream`.
///
/// With a weight for 8-bit activations, `x` has their dtype or any of fp16, bf16 and fp32. `out`
/// has one of those three, or int8. For w8a8 it may be int32, which takes the exact sums.
void linear(const TensorView& x, const LinearWeight& weight, const MutableTensorView& out,
            const LinearOptions& options = {}, Stream stream = nullptr);

/// The workspace that `linear` can use for these operands: at most 32 MiB, and for 8-bit
/// activations 256 MiB more.
int64_t linear_workspace_bytes(const TensorView& x, const LinearWeight& weight);

/// Describes the plans that `linear` has for `m` tokens, its own choice first. They
/// assume a whole workspace.
std::vector<std::string> linear_plans(int64_t m, const LinearWeight& weight, int max_sms = 0);

}  // namespace nybble
