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
#include "numbers/number.h"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace nybble {

/// Both sign bits of a register. As an addend it is -0, which changes nothing.
inline constexpr uint32_t kSigns = 0x80008000;

template <class T, int kBits>
class PairDecoder {
  static constexpr bool kHalf = std::is_same_v<T, Float16>;
  static constexpr uint32_t kLift = kHalf ? 0x78007800 : 0x7f007f00;  // 2^15 or 2^127, twice
  static constexpr float kUnitsPerOne = kHalf ? 512 : 64;  // 2^24 / 2^15 or 2^133 / 2^127

 public:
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

/// Decodes to the weights' own values, rounded once, for kernels with too many sums to scale them
/// group by group. fp16 lacks the range to keep a power of two in its results, so there a byte goes
/// into the mantissa of 1024 instead of a subnormal.
template <class T, int kBits>
class ScalingDecoder {
  static constexpr bool kHalf = std::is_same_v<T, Float16>;
  static constexpr uint32_t kBase = kHalf ? 0x64006400 : 0;
  static constexpr uint32_t kLift = kHalf ? 0x3c003c00 : 0x7f007f00;       // 1 or 2^127, twice
  static constexpr uint32_t kSixteenth = kHalf ? 0x2c002c00 : 0x7d007d00;  // of that
  static constexpr uint32_t kOddLift = kBits == 4 ? kSixteenth : kLift;
  static constexpr uint32_t kEvenMask = kBits == 4 ? 0x000f000f : 0x00ff00ff;
  static constexpr uint32_t kOddMask = kBits == 4 ? 0x00f000f0 : 0x00ff00ff;

 public:
  /// What a sum of results is multiplied by to give true values.
  static constexpr float kFactor = kHalf ? 1 : 64;

  ScalingDecoder() = default;

  /// `zeros` holds the pair's two stored zero-point bytes, and `scales` its two scales.
  __device__ ScalingDecoder(uint32_t zeros, uint32_t scales) {
    minus_even_ = ptx::fma_x2<T>(__byte_perm(zeros, kBase, 0x5050), kLift | kSigns, kSigns);
    minus_odd_ =
        ptx::fma_x2<T>(field<kOddMask>(__byte_perm(zeros, 0, 0x1111)), kOddLift | kSigns, kSigns);
    even_scale_ = __byte_perm(scales, 0, 0x1010);
    odd_scale_ = __byte_perm(scales, 0, 0x3232);
  }

  /// As `PairDecoder::decode`.
  __device__ void decode(uint32_t (&a)[4], uint32_t even, uint32_t odd) const {
    a[0] = value(field<kEvenMask>(even), kLift, minus_even_, even_scale_);
    a[1] = value(field<kOddMask>(odd), kOddLift, minus_odd_, odd_scale_);
    a[2] = value(upper_field<kEvenMask>(even), kLift, minus_even_, even_scale_);
    a[3] = value(upper_field<kOddMask>(odd), kOddLift, minus_odd_, odd_scale_);
  }

 private:
  template <uint32_t kMask>
  __device__ static uint32_t field(uint32_t word) {
    return kHalf ? ptx::and_or(word, kMask, kBase) : word & kMask;
  }

  template <uint32_t kMask>
  __device__ static uint32_t upper_field(uint32_t word) {
    return kBits == 4 ? field<kMask>(word >> 8) : __byte_perm(word, kBase, 0x5351);
  }

  __device__ static uint32_t value(uint32_t fields, uint32_t lift, uint32_t minus, uint32_t scale) {
    return ptx::fma_x2<T>(ptx::fma_x2<T>(fields, lift, minus), scale, kSigns);
  }

  uint32_t minus_even_;
  uint32_t minus_odd_;
  uint32_t even_scale_;
  uint32_t odd_scale_;
};

/// The same values as a ScalingDecoder gives, for a symmetric bf16 weight, in half the
/// multiply-adds. Its zero point is a power of two, so that times a scale is exact and can be the
/// addend.
template <int kBits>
class SymmetricDecoder {
  using T = BFloat16;

  // 2^112, twice. A scale is at most WeightSpec::kMaxValue, so it stays finite.
  static constexpr uint32_t kLift = 0x77807780;
  static constexpr uint32_t kOddLift = kBits == 4 ? kLift - 0x02000200 : kLift;
  static constexpr uint32_t kEvenMask = kBits == 4 ? 0x000f000f : 0x00ff00ff;
  static constexpr uint32_t kOddMask = kBits == 4 ? 0x00f000f0 : 0x00ff00ff;

 public:
  static constexpr float kFactor = 0x1p21F;  // 2^133 / 2^112

  SymmetricDecoder() = default;

  __device__ SymmetricDecoder(uint32_t /*zeros*/, uint32_t scales) {
    constexpr uint32_t kMinusZero = kSigns | 0x00800080 * (127 - 21 + kBits - 1);
    const uint32_t even = __byte_perm(scales, 0, 0x1010);
    const uint32_t odd = __byte_perm(scales, 0, 0x3232);
    even_scale_ = ptx::fma_x2<T>(even, kLift, kSigns);
    odd_scale_ = ptx::fma_x2<T>(odd, kOddLift, kSigns);
    minus_even_ = ptx::fma_x2<T>(even, kMinusZero, kSigns);
    minus_odd_ = ptx::fma_x2<T>(odd, kMinusZero, kSigns);
  }

  /// As `PairDecoder::decode`.
  __device__ void decode(uint32_t (&a)[4], uint32_t even, uint32_t odd) const {
    a[0] = ptx::fma_x2<T>(even & kEvenMask, even_scale_, minus_even_);
    a[1] = ptx::fma_x2<T>(odd & kOddMask, odd_scale_, minus_odd_);
    a[2] = ptx::fma_x2<T>(upper_field<kEvenMask>(even), even_scale_, minus_even_);
    a[3] = ptx::fma_x2<T>(upper_field<kOddMask>(odd), odd_scale_, minus_odd_);
  }

 private:
  template <uint32_t kMask>
  __device__ static uint32_t upper_field(uint32_t word) {
    return kBits == 4 ? word >> 8 & kMask : __byte_perm(word, 0, 0x4341);
  }

  uint32_t minus_even_;
  uint32_t minus_odd_;
  uint32_t even_scale_;
  uint32_t odd_scale_;
};

/// Decodes 4-bit codes to int8, for 32 columns a cell.
class NibbleDecoder {
  static constexpr uint32_t kOnes = 0x01010101;

 public:
  /// `zeros` holds the pair's two stored zero-point bytes.
  __device__ explicit NibbleDecoder(uint32_t zeros) {
    even_ = __byte_perm(0x80 - (zeros & 0xf), 0, 0);
    odd_ = __byte_perm(0x80 - (zeros >> 12), 0, 0);
  }

  /// Half of the A operand, from one word of a cell. With 128 added, no byte borrows from the next.
  __device__ void decode(uint32_t& even, uint32_t& odd, uint32_t word) const {
    even = ((word & 0xf * kOnes) + even_) ^ 0x80 * kOnes;
    odd = ((word >> 4 & 0xf * kOnes) + odd_) ^ 0x80 * kOnes;
  }

 private:
  uint32_t even_;
  uint32_t odd_;
};

/// The same for a weight without zero points, in under half the instructions. The results are
/// kFactor times too large.
struct SymmetricNibbleDecoder {
  static constexpr float kFactor = 16;

  __device__ void decode(uint32_t& even, uint32_t& odd, uint32_t word) const {
    even = ptx::and_xor(word << 4, 0xf0f0f0f0, 0x80808080);
    odd = ptx::and_xor(word, 0xf0f0f0f0, 0x80808080);
  }
};

/// One lane's part of a block of weights in shared memory.
template <int kBits>
class LaneCodes {
 public:
  /// `first` is the address of the lane's first cell.
  __device__ void load(ptx::SharedAddress first) {
#pragma unroll
    for (int i = 0; i < kBits / 2; ++i) {
      *reinterpret_cast<uint4*>(words_ + 4 * i) = ptx::shared_at<uint4>(first + 512 * i);
    }
  }

  /// The A operand for the block's columns `16 * step` and on.
  template <class Decoder>
  __device__ void decode(uint32_t (&a)[4], int step, const Decoder& decoder) const {
    const int even = kBits == 4 ? step : step / 2 * 4 + step % 2;
    decoder.decode(a, words_[even], words_[kBits == 4 ? even : even + 2]);
  }

  /// The int8 A operands for all of a 4-bit block's spans.
  template <class DecoderFor>
  __device__ void decode_int8(uint32_t (&a)[kChunkSpans][4],
                              const DecoderFor& decoder_for_span) const {
#pragma unroll
    for (int word = 0; word < 2 * kChunkSpans; ++word) {
      uint32_t* half = &a[word / 2][word % 2 * 2];
      decoder_for_span(word / 2).decode(half[0], half[1], words_[word]);
    }
  }

  /// The two stored zero-point bytes of the lane's pair.
  __device__ static uint32_t zeros(bool has_zeros, ptx::SharedAddress address) {
    constexpr int kZero = symmetric_zero(kBits);
    return has_zeros ? ptx::shared_at<uint16_t>(address)
                     : kZero | odd_byte(kBits, kZero, kZero) << 8;
  }

 private:
  uint32_t words_[2 * kBits];
};

}  // namespace nybble
