// Turns a query's weighted sum of values into its results, for every back end.
#pragma once

#include <cmath>

#include "attention/sequences.h"
#include "formats/quad.h"
#include "numbers/narrow.h"
#include "numbers/quick_math.h"

namespace nybble::attn {

/// A product of numbers from the host and from device memory.
struct Factor {
  static constexpr int kMaxTerms = 3;

  float value = 1;
  const float* terms[kMaxTerms] = {};

  NYBBLE_HD float operator()() const {
    if (terms[0] == nullptr) return value;
    float product = value;
    NYBBLE_UNROLL
    for (const float* term : terms) product *= term != nullptr ? *term : 1;
    return product;
  }
};

/// What some keys give a query, but for the values. Scores count in powers of two.
struct alignas(8) Weights {
  float top = -INFINITY;  ///< The highest score.
  float sum = 0;          ///< Of `2^(score - top)`.

  /// What sums that count from `from` are multiplied by to count from `to`.
  NYBBLE_HD static float shift(float from, float to) {
    return quick_exp2(from - (to == -INFINITY ? 0 : to));
  }
};

/// Four adjacent columns of a query's result, over some of its keys.
struct Partial {
  Weights weights;
  float values[4] = {};

  template <int kCount>
  NYBBLE_HD static Partial sum(const Partial (&parts)[kCount]) {
    Partial all;
    NYBBLE_UNROLL
    for (const Partial& part : parts) all.weights.top = fmaxf(all.weights.top, part.weights.top);
    NYBBLE_UNROLL
    for (const Partial& part : parts) {
      const float factor = Weights::shift(part.weights.top, all.weights.top);
      all.weights.sum += factor * part.weights.sum;
      for (int i = 0; i < 4; ++i) all.values[i] += factor * part.values[i];
    }
    return all;
  }
};

/// One head of one token.
struct Query {
  int sequence = 0;
  int token = 0;
  int head = 0;
};

struct Output {
  static constexpr int kBlockCols = 16;  ///< That share a scale in NVFP4.

  Heads out;
  DType dtype = DType::kBFloat16;  ///< uint8 stands for NVFP4.
  Heads lse;
  Heads stats;
  const float* sinks = nullptr;
  Factor v_scale;
  Factor out_scale;

  // For NVFP4.
  Factor global_scale;
  uint8_t* block_scales = nullptr;
  int head_blocks = 0;
  int padded_blocks = 0;  ///< In a token's row of scales.
  int64_t first_row = 0;
  int sequence_rows = 0;  ///< 0 where tokens are packed.

  /// Whether there are no sinks, no statistics and no scales but `v_scale.value`.
  bool is_plain = false;

  /// Stores a query's statistics if `leads`, and returns the factor from its sums to its results.
  NYBBLE_HD float normalize(Query query, Weights keys, bool leads) const {
    if (is_plain) return plain_factor(keys);
    Partial all{keys, {v_scale() * quick_reciprocal(out_scale())}};
    if (sinks != nullptr) all = Partial::sum<2>({all, {{sinks[query.head] * kLog2E, 1}}});
    if (leads) store_statistics(query, keys, all.weights);
    return all.weights.sum == 0 ? 0 : all.values[0] * quick_reciprocal(all.weights.sum);
  }

  /// Stores four of a query's results. `block_max(col, x)` gives the highest x among the four calls
  /// for an NVFP4 block.
  template <class BlockMax>
  NYBBLE_HD void store(Query query, int col, const float (&values)[4],
                       const BlockMax& block_max) const {
    char* row = out.at(query.sequence, query.token, query.head);
    if (dtype == DType::kBFloat16) return store_as<BFloat16>(row, col, values);
    if (dtype == DType::kFloat16) return store_as<Float16>(row, col, values);
    if (dtype == DType::kFloat32) return store_as<Float32>(row, col, values);
    if (dtype == DType::kUInt8) return store_nvfp4(query, row, col, values, block_max);
    *reinterpret_cast<uint32_t*>(row + col) = E4M3::quad(values);
  }

  /// Both steps, for four columns.
  template <class BlockMax>
  NYBBLE_HD void finish(Query query, int col, const Partial& all, const BlockMax& block_max) const {
    const float factor = normalize(query, all.weights, col == 0);
    const float* sums = all.values;
    const float values[] = {sums[0] * factor, sums[1] * factor, sums[2] * factor, sums[3] * factor};
    store(query, col, values, block_max);
  }

  /// The same where the output `is_plain`, and in the format T.
  template <class T>
  NYBBLE_HD void finish_plain(Query query, int col, Partial all) const {
    for (float& value : all.values) value *= plain_factor(all.weights);
    store_as<T>(out.at(query.sequence, query.token, query.head), col, all.values);
  }

  /// The highest magnitude, or NaN if there is one.
  NYBBLE_HD static float top_magnitude(float so_far, float value) {
    return std::isnan(so_far) || fabsf(value) <= so_far ? so_far : fabsf(value);
  }

  NYBBLE_HD static float top_magnitude(const float (&values)[4]) {
    float top = 0;
    for (const float value : values) top = top_magnitude(top, value);
    return top;
  }

 private:
  NYBBLE_HD float plain_factor(Weights keys) const {
    return keys.sum == 0 ? 0 : v_scale.value * quick_reciprocal(keys.sum);
  }

  NYBBLE_HD void store_statistics(Query query, Weights keys, Weights total) const {
    const auto at = [&](const Heads& heads) {
      return reinterpret_cast<float*>(heads.at(query.sequence, query.token, query.head));
    };
    if (lse.data != nullptr) *at(lse) = total.top + quick_log2(total.sum);
    if (stats.data == nullptr) return;
    const float top = keys.top == -INFINITY ? total.top : keys.top;
    at(stats)[0] = std::isnan(total.sum) ? total.sum : top * std::numbers::ln2_v<float>;
    at(stats)[1] = total.sum * Weights::shift(total.top, top);
  }

  template <class T>
  NYBBLE_HD static void store_as(char* row, int col, const float (&values)[4]) {
    Quad<T>::from(values).template write<4, true>(reinterpret_cast<T*>(row) + col, 4, true);
  }

  template <class BlockMax>
  NYBBLE_HD void store_nvfp4(Query query, char* row, int col, const float (&values)[4],
                             const BlockMax& block_max) const {
    const float global = global_scale();
    const E4M3 scale = E4M3::from(global * block_max(col, top_magnitude(values)) * (1 / kMaxE2M1));
    const float factor = scale.value() == 0 ? 0 : global * quick_reciprocal(scale.value());
    unsigned codes = 0;
    for (int i = 0; i < 4; ++i) codes |= to_e2m1(values[i] * factor) << (4 * i);
    *reinterpret_cast<uint16_t*>(row + col / 2) = static_cast<uint16_t>(codes);
    if (col % kBlockCols != 0) return;

    const int64_t r = first_row + int64_t{query.sequence} * sequence_rows + query.token;
    const int64_t c = query.head * head_blocks + col / kBlockCols;
    block_scales[r / 128 * 128 * padded_blocks + c / 4 * 512 + r % 32 * 16 + r % 128 / 32 * 4 +
                 c % 4] = scale.bits;
  }
};

#ifdef __CUDACC__
/// For `Output::store`, where four adjacent lanes hold a block.
struct LaneBlockMax {
  unsigned lanes = 0xfU << (threadIdx.x % 32 & ~3U);  ///< Those that call it together.

  __device__ float operator()(int /*col*/, float top) const {
    top = Output::top_magnitude(top, __shfl_xor_sync(lanes, top, 1));
    return Output::top_magnitude(top, __shfl_xor_sync(lanes, top, 2));
  }
};
#endif

}  // namespace nybble::attn
