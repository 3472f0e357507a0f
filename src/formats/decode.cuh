// Turns packed codes (layout.h) into tensor-core operands, exactly and with zero points removed.
//
// In fp16 and bf16 alike, the bit patterns 0 to 255 are evenly spaced. So a byte in the low end of
// a half register already is its value times a tiny power of two, and one packed multiply-add lifts
// it into the normal range and subtracts the zero point. The result, within +-255 units, is exact.
//
// With 4 bits the odd row is never unpacked. Its operand is the whole byte, `16 * odd + even`, and
// the even row's sum comes off its sum afterwards. Eight weights then cost four logic instructions
// and four multiply-adds, which run on different pipes.
#pragma once

#include "formats/layout.h"
#include "formats/number.h"
#include "ptx/mma.cuh"

namespace nybble {

template <class T, int kBits>
class PairDecoder {
  static constexpr bool kHalf = std::is_same_v<T, Float16>;
  static constexpr uint32_t kLift = kHalf ? 0x78007800 : 0x7f007f00;  // 2^15 or 2^127, twice
  static constexpr uint32_t kSigns = 0x80008000;
  static constexpr float kUnitsPerOne = kHalf ? 512 : 64;  // 2^24 / 2^15 or 2^133 / 2^127

 public:
  /// The two zero-point bytes of a pair without any.
  static constexpr uint32_t kSymmetricZeros =
      symmetric_zero(kBits) | odd_byte(kBits, symmetric_zero(kBits), symmetric_zero(kBits)) << 8;

  /// What a sum of `even_sum` or `odd_sum` results is multiplied by to give true values.
  static constexpr float kEvenFactor = kUnitsPerOne;
  static constexpr float kOddFactor = kBits == 4 ? kUnitsPerOne / 16 : kUnitsPerOne;

  /// `zeros` holds the pair's two stored zero-point bytes.
  __device__ explicit PairDecoder(uint32_t zeros) {
    minus_even_ = ptx::fma_x2<T>(__byte_perm(zeros, 0, 0x4040), kLift | kSigns, kSigns);
    minus_odd_ = ptx::fma_x2<T>(__byte_perm(zeros, 0, 0x4141), kLift | kSigns, kSigns);
  }

  /// The A operand for 16 columns, from one word of each row's cell (the same word with 4 bits).
  __device__ void decode(uint32_t (&a)[4], uint32_t even, uint32_t odd) const {
    constexpr uint32_t kEvenMask = kBits == 4 ? 0x000f000f : 0x00ff00ff;
    a[0] = ptx::fma_x2<T>(even & kEvenMask, kLift, minus_even_);
    a[1] = ptx::fma_x2<T>(odd & 0x00ff00ff, kLift, minus_odd_);
    a[2] = ptx::fma_x2<T>(__byte_perm(even, 0, 0x4341) & (kBits == 4 ? kEvenMask : ~0U), kLift,
                          minus_even_);
    a[3] = ptx::fma_x2<T>(__byte_perm(odd, 0, 0x4341), kLift, minus_odd_);
  }

  /// The odd row's sum, from the sums that the tensor cores made for the pair.
  __device__ static float odd_sum(float even, float odd) { return kBits == 4 ? odd - even : odd; }

 private:
  uint32_t minus_even_;
  uint32_t minus_odd_;
};

}  // namespace nybble
