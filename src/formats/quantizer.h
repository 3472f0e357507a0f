// Round-to-nearest quantization of one group of weights.
#pragma once

#include <cmath>

#include "formats/layout.h"

namespace nybble {

/// A group's scale, still in fp32, and zero point.
struct GroupParams {
  float scale = 0;
  int zero = 0;
};

struct Quantizer {
  int bits = 0;
  bool has_zeros = false;

  /// `low` and `high` bound the group's values and 0, so that 0 always has an exact code.
  NYBBLE_HD GroupParams params(float low, float high) const {
    if (!has_zeros) {
      const int zero = symmetric_zero(bits);
      return {fmaxf(-low, high) / static_cast<float>(zero), zero};
    }
    const float scale = fmaxf(high - low, 1e-5F) / max_code();
    return {scale, clamp(-rintf(low / scale))};
  }

  /// Ties go away from zero without zero points, and to even codes with them.
  NYBBLE_HD int code(float value, GroupParams group) const {
    if (group.scale == 0) return group.zero;
    const float steps = value / group.scale;
    const auto zero = static_cast<float>(group.zero);
    return clamp(has_zeros ? rintf(steps + zero) : roundf(steps) + zero);
  }

 private:
  NYBBLE_HD float max_code() const { return static_cast<float>((1 << bits) - 1); }

  NYBBLE_HD int clamp(float code) const {
    return static_cast<int>(code < 0 ? 0 : code > max_code() ? max_code() : code);
  }
};

}  // namespace nybble
