#pragma once

#include <cstdint>
#include <optional>

#include "nybble/tensor.h"

namespace nybble {

/// The shape and number format of a quantized `[n, k]` weight, worth `(code - zero) * scale`.
struct WeightSpec {
  static constexpr int kPerChannel = 0;
  static constexpr int64_t kMaxExtent = int64_t{1} << 24;

  int64_t n = 0;                   ///< Output channels, up to kMaxExtent.
  int64_t k = 0;                   ///< Inputs, up to kMaxExtent.
  int bits = 4;                    ///< 4 or 8.
  int group_size = 128;            ///< 32, 64, 128 or kPerChannel. The last group may be short.
  bool has_zeros = false;          ///< Without zero points, zero is `2^(bits - 1)`.
  DType dtype = DType::kBFloat16;  ///< Of scales, activations and results: fp16 or bf16.

  /// Scales per output channel.
  constexpr int64_t groups() const {
    return group_size == kPerChannel ? 1 : (k + group_size - 1) / group_size;
  }
};

/// A packed weight in memory that the caller owns. Its bytes may be copied to any device, but their
/// layout is private to this version of the library: save `unpack`'s results instead.
///
/// Kernels read a weight before earlier work on their stream has ended. So `pack` and `quantize`
/// wait for their stream, and code that copies a weight's bytes must do the same.
struct Weight {
  static constexpr int kAlignment = 16;

  WeightSpec spec;
  const void* data = nullptr;  ///< `packed_bytes(spec)` bytes, aligned to kAlignment.
  Device device;
};

/// Bytes of storage that a packed weight needs.
int64_t packed_bytes(const WeightSpec& spec);

/// Packs uint8 `codes` `[n, k]`, `scales` `[n, groups]` and uint8 `zeros` `[n, groups]` into
/// `storage`, a uint8 vector on their device. The inputs may have any strides.
Weight pack(const WeightSpec& spec, const TensorView& codes, const TensorView& scales,
            const std::optional<TensorView>& zeros, const MutableTensorView& storage,
            Stream stream = nullptr);

/// Rounds `weight`, `[n, k]` in fp32, fp16 or bf16 with any strides, to the nearest codes and packs
/// them into `storage`.
Weight quantize(const WeightSpec& spec, const TensorView& weight, const MutableTensorView& storage,
                Stream stream = nullptr);

/// The inverse of `pack`. `zeros` is filled for symmetric weights too, if it is given.
void unpack(const Weight& weight, const MutableTensorView& codes, const MutableTensorView& scales,
            const std::optional<MutableTensorView>& zeros, Stream stream = nullptr);

/// Writes the weight's values to `out`, `[n, k]` in fp32 (which is exact), fp16 or bf16.
void dequantize(const Weight& weight, const MutableTensorView& out, Stream stream = nullptr);

}  // namespace nybble
