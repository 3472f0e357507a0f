#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "nybble/tensor.h"

namespace nybble {

/// The activations that the tensor cores multiply a weight with.
enum class Inputs {
  k16Bit,  ///< The weight's dtype: the schemes w4a16 and w8a16.
  kInt8,   ///< w4a8, and w8a8, which is symmetric and per channel.
  kE4M3,   ///< fp8. It is per channel, and its codes are e4m3, worth `code * scale`.
};

/// The shape and number format of a quantized `[n, k]` weight, worth `(code - zero) * scale`.
struct WeightSpec {
  static constexpr int kPerChannel = 0;
  static constexpr int64_t kMaxExtent = int64_t{1} << 24;
  static constexpr int64_t kMaxInt8K = (1 << 17) - 1;  ///< So that sums fit an int32.
  static constexpr float kMaxValue = 65504;  ///< Of a scale, or of a weight to be quantized.

  int64_t n = 0;           ///< Output channels, up to kMaxExtent.
  int64_t k = 0;           ///< Inputs, up to kMaxExtent.
  int bits = 4;            ///< 4 or 8.
  int group_size = 128;    ///< 32, 64, 128 or kPerChannel. The last group may be short.
  bool has_zeros = false;  ///< Without zero points, zero is `2^(bits - 1)`.

  /// Of scales and results: fp16 or bf16. w8a8 and fp8 may also have fp32.
  DType dtype = DType::kBFloat16;

  /// For `Gate::kHalves` only: each row `j` is packed beside row `j + n / 2`.
  bool paired = false;

  /// Set by `reordered`: the columns after sorting them into whole groups.
  int64_t sorted_k = 0;

  Inputs inputs = Inputs::k16Bit;

  /// For w8a8 only: at most two of each four adjacent values in a row are not zero.
  bool sparse = false;

  constexpr int64_t packed_k() const { return sorted_k > 0 ? sorted_k : k; }

  /// Scales per output channel.
  constexpr int64_t groups() const {
    return group_size == kPerChannel ? 1 : (packed_k() + group_size - 1) / group_size;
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

/// The spec of an act-order weight, in which column `i` belongs to group `g_idx[i]`. Groups may
/// have any sizes; `group_size` shrinks where that saves padding. Columns that are in order already
/// leave the spec as it is.
WeightSpec reordered(WeightSpec spec, std::span<const int32_t> g_idx);

/// A weight before packing. The matrices may have any strides.
struct Codes {
  /// `[n, k]`: uint8. w8a8 also takes int8, which has no zero point, and fp8 takes e4m3 or its
  /// bits.
  TensorView codes;
  TensorView scales;                  ///< `[n, groups]`.
  std::optional<TensorView> zeros{};  ///< uint8 `[n, groups]`.
  std::span<const int32_t> g_idx{};   ///< In host memory: what `reordered` was given, if anything.
};

/// Packs a weight into `storage`, a uint8 vector on the device of its matrices.
Weight pack(const WeightSpec& spec, const Codes& codes, const MutableTensorView& storage,
            Stream stream = nullptr);

/// Rounds `weight`, `[n, k]` in fp32, fp16 or bf16 with any strides, to the nearest codes and packs
/// them into `storage`. A sparse weight keeps the two largest magnitudes of each four.
Weight quantize(const WeightSpec& spec, const TensorView& weight, const MutableTensorView& storage,
                Stream stream = nullptr);

/// The same with one scale for all rows, for a symmetric per-channel spec.
Weight quantize_per_tensor(const WeightSpec& spec, const TensorView& weight,
                           const MutableTensorView& storage, Stream stream = nullptr);

/// The inverse of `pack`. `codes` is uint8. `zeros` is filled for symmetric weights too, if it is
/// given.
void unpack(const Weight& weight, const MutableTensorView& codes, const MutableTensorView& scales,
            const std::optional<MutableTensorView>& zeros, Stream stream = nullptr);

/// For each column, its group among those that `unpack` gives. Waits for `stream`.
std::vector<int32_t> group_index(const Weight& weight, Stream stream = nullptr);

/// Writes the weight's values to `out`, `[n, k]` in fp32 (which is exact), fp16 or bf16.
void dequantize(const Weight& weight, const MutableTensorView& out, Stream stream = nullptr);

}  // namespace nybble
