// Round-to-nearest quantization of one group of weights.
#pragma once

#include <cmath>

#include "formats/block.h"
#include "numbers/narrow.h"

namespace nybble {

/// A group's scale, still in fp32, and zero point.
struct GroupParams {
  float scale = 0;
  int zero = 0;
};

/// The code that is worth 0 in a weight without zero points.
NYBBLE_HD constexpr int implied_zero(const WeightSpec& spec) {
  return spec.inputs == Inputs::kE4M3 ? 0 : symmetric_zero(spec.bits);
}

struct Quantizer {
  const WeightSpec& spec;

  /// `low` and `high` bound the group's values and 0, so that 0 always has an exact code.
  NYBBLE_HD GroupParams params(float low, float high) const {
    if (spec.has_zeros) {
      const float scale = fmaxf(high - low, 1e-5F) / max_code();
      return {scale, clamp(-rintf(low / scale))};
    }
    const float range = fmaxf(-low, high);
    const int zero = implied_zero(spec);
    if (!is_in_cores(scheme_of(spec))) return {range / static_cast<float>(zero), zero};
    return {rounded_to(spec.dtype, range / (zero == 0 ? E4M3::kMax : Int8::kMax)), zero};
  }

  /// Ties go to even codes, but away from zero in symmetric weights that kernels decode.
  NYBBLE_HD int code(float value, GroupParams group) const {
    if (group.scale == 0) return group.zero;
    const float steps = value / group.scale;
    if (spec.inputs == Inputs::kE4M3) return E4M3::from(steps).bits;
    const auto zero = static_cast<float>(group.zero);
    if (is_in_cores(scheme_of(spec))) return clamp(rintf(steps) + zero);
    return clamp(spec.has_zeros ? rintf(steps + zero) : roundf(steps) + zero);
  }

 private:
  NYBBLE_HD float max_code() const { return static_cast<float>((1 << spec.bits) - 1); }

  NYBBLE_HD int clamp(float code) const {
    return static_cast<int>(code < 0 ? 0 : code > max_code() ? max_code() : code);
  }
};

}  // namespace nybble
