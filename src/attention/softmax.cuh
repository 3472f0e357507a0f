// The running softmax of every GPU kernel, on scores as the tensor cores leave them. Lane 4g + t
// has two rows, g and g + 8. Its score 4i + 2r + c is row r's, for key 8i + 2t + c.
#pragma once

#include <cfloat>

#include "attention/problem.h"
#include "ptx/wgmma.cuh"

namespace nybble::attn {

/// Calls `function(value, r)`. Sums of values lie like scores.
template <int kCount, class Function>
__device__ __forceinline__ void for_each_score(float (&values)[kCount], const Function& function) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) function(values[i], i / 2 % 2);
}

/// The masks of a warp's 16 rows.
class WarpMask {
 public:
  /// Rows from `rows` on do not exist, and repeat the last one.
  __device__ WarpMask(const Problem& problem, const Sequence& sequence, int first_row, int rows) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = min(first_row + static_cast<int>(threadIdx.x % 32 / 4) + 8 * r, rows - 1);
      rows_[r] = problem.sequences.visible(sequence, row / problem.group);
    }
    // Later rows begin no earlier, and end no earlier.
    certain_begin_ = __shfl_sync(~0U, rows_[1].begin, 31);
    certain_end_ = __shfl_sync(~0U, rows_[0].certain_end(), 0);
  }

  /// The same mask, or one that shows nothing.
  __device__ WarpMask unless(bool hides_all) const {
    WarpMask mask = *this;
    if (hides_all) mask.rows_[0].end = mask.rows_[1].end = mask.certain_end_ = 0;
    return mask;
  }

  /// Keys that cover all those that any row sees.
  __device__ Range any() const {
    const int begin = __shfl_sync(~0U, rows_[0].begin, 0);
    return {begin, __shfl_sync(~0U, rows_[1].end, 31) - begin};
  }

  __device__ bool shows_all(int first_key, int keys) const {
    return first_key >= certain_begin_ && first_key + keys <= certain_end_;
  }

  template <int kCount>
  __device__ __forceinline__ void apply(float (&scores)[kCount], int first_key) const {
    const int key = first_key + threadIdx.x % 4 * 2;
    uint32_t shown[2];
#pragma unroll
    for (int r = 0; r < 2; ++r)
      shown[r] = before(rows_[r].end - key) & ~before(rows_[r].begin - key);
    if (rows_[0].tree != nullptr) {
#pragma unroll 1
      for (int i = 0; i < kCount / 2; ++i) {
#pragma unroll
        for (int r = 0; r < 2; ++r)
          shown[r] &= ~(uint32_t{!rows_[r].has(key + i / 2 * 8 + i % 2)} << i);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        float& score = scores[i / 2 * 4 + 2 * r + i % 2];
        score = (shown[r] >> i & 1) != 0 ? score : -INFINITY;
      }
    }
  }

 private:
  // A bit for each of a row's scores in this lane whose key is less than `distance` after the
  // first.
  __device__ static uint32_t before(int distance) {
    const unsigned keys = max(distance, 0);
    return __funnelshift_lc(~0U, 0, keys / 8 * 2 + min(keys % 8, 2U));
  }

  VisibleKeys rows_[2];
  int certain_begin_;
  int certain_end_;
};

/// The A operand for a step of 16 keys or, in e4m3, 32.
template <class T, int kCount>
__device__ __forceinline__ void round_weights(uint32_t (&a)[4], const float (&weights)[kCount],
                                              int step) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(T) == 1) {
      const float* row = &weights[16 * step + i / 2 * 8 + i % 2 * 2];
      a[i] = T::quad({row[0], row[1], row[4], row[5]});
    } else {
      a[i] = T::pair(weights[8 * step + 2 * i], weights[8 * step + 2 * i + 1]);
    }
  }
}

/// A row's true Weights, and what its sums of values must be multiplied by to match them.
struct alignas(16) RowTotals {
  Weights weights;
  float unit = 1;
  float unused = 0;  ///< In place of padding, as in Sequence.
};

/// A row's weights count from a base, which moves only once a score is far above it. So most steps
/// need no exchange between lanes, and leave the sums of values alone.
template <class T>
class Softmax {
  // In powers of two. A new base gives the top score the weight kBoost, which keeps small weights
  // in T's range, and no weight exceeds kMost.
  static constexpr float kBoost = std::is_same_v<T, BFloat16> ? 0 : sizeof(T) == 1 ? 8 : 9;
  static constexpr float kMost = sizeof(T) == 1 ? 8.8F : 15;

 public:
  /// A row's products are multiplied by its scale.
  __device__ Softmax(const Scoring& scoring, float first_scale, float second_scale, bool is_bad)
      : scoring_(scoring),
        // Otherwise the highest product gives the highest score, so scaling can wait.
        scales_first_(__any_sync(~0U, scoring.cap > 0 || !(fminf(first_scale, second_scale) > 0))),
        early_scales_{first_scale, second_scale},
        scales_{scales_first_ ? 1 : first_scale, scales_first_ ? 1 : second_scale},
        sums_{is_bad ? NAN : 0, is_bad ? NAN : 0} {}

  /// Masks a step's products, and notes the highest.
  template <int kCount>
  __device__ __forceinline__ void observe(float (&scores)[kCount], const WarpMask& mask,
                                          int first_key) {
    if (__builtin_expect(scales_first_ || !mask.shows_all(first_key, 2 * kCount), false))
      this->mask(scores, mask, first_key);
    find_tops(scores);
  }

  /// The two halves of that. Keys that all rows see need only the second, unless `scales_first`.
  template <int kCount>
  __device__ __forceinline__ void mask(float (&scores)[kCount], const WarpMask& mask,
                                       int first_key) const {
    if (scales_first_) {
      for_each_score(scores, [&](float& x, int r) { x *= early_scales_[r]; });
      if (scoring_.cap > 0)
        for_each_score(scores, [&](float& x, int /*r*/) { x = scoring_.capped(x); });
    }
    if (!mask.shows_all(first_key, 2 * kCount)) mask.apply(scores, first_key);
  }

  template <int kCount>
  __device__ __forceinline__ void find_tops(const float (&scores)[kCount]) {
    // Four chains overlap their latency.
    float tops[] = {tops_[0], scores[1], tops_[1], scores[3]};
#pragma unroll
    for (int i = 0; i < kCount; ++i) tops[i % 4] = fmaxf(tops[i % 4], scores[i]);
    for (int r = 0; r < 2; ++r) tops_[r] = fmaxf(tops[2 * r], tops[2 * r + 1]);
  }

  /// Then turns them into weights. If a base moves, it first calls `keep` with what each row's
  /// earlier sums must be multiplied by.
  template <int kCount, class Keep>
  __device__ __forceinline__ void weigh(float (&scores)[kCount], const Keep& keep) {
    if (__builtin_expect(__any_sync(~0U, is_over(tops_[0], 0) || is_over(tops_[1], 1)), false)) {
      const float kept[] = {move_base(0), move_base(1)};
      keep(kept);
    }
    float added[] = {0, 0};
    for_each_score(scores, [&](float& x, int r) { x = weight(x, r, added); });
    for (int r = 0; r < 2; ++r) sums_[r] += added[r];
  }

  /// If so, `try_to_weigh` does not apply.
  __device__ bool scales_first() const { return scales_first_; }

  /// Does as `observe`, `weigh` and `round_weights` for keys that all rows see, but does not find
  /// the true top score. If a base has to move it fails, and those must follow. Before it writes
  /// those, it makes kAhead steps of them and calls `wait` with their sum.
  template <int kAhead, int kCount, class Wait>
  __device__ __forceinline__ bool try_to_weigh(const float (&scores)[kCount],
                                               uint32_t (&weights)[kCount / 8][4],
                                               const Wait& wait) {
    float added[] = {0, 0};
    uint32_t made[kCount / 8][4];
#pragma unroll
    for (int step = 0; step < kCount / 8; ++step) {
      if (step == kAhead) {
        wait(added[0] + added[1]);
        // ptxas would make a plain copy's source its target, ahead of the wait.
        const uint32_t zero = __float_as_uint(fminf(added[0], 0));
#pragma unroll
        for (int i = 0; i < 4 * kAhead; ++i) made[i / 4][i % 4] |= zero;
      }
      float eight[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) eight[i] = weight(scores[8 * step + i], i / 2 % 2, added);
      if (step >= kAhead) ptx::wgmma_hold(eight);
      round_weights<T>(made[step], eight, 0);
    }
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) weights[i / 4][i % 4] = made[i / 4][i % 4];
    const float limit = 0.99F * exp2f(kMost);
    if (__builtin_expect(__any_sync(~0U, fmaxf(added[0], added[1]) > limit), false)) {
      // Even if no one weight is too large, that row's base must move, or every step would fail.
      for (int r = 0; r < 2; ++r) {
        const float top = fminf(__fdividef(bases_[r] + kMost + 1, scales_[r]), FLT_MAX);
        if (added[r] > limit) tops_[r] = fmaxf(tops_[r], top);
      }
      return false;
    }
    for (int r = 0; r < 2; ++r) sums_[r] += added[r];
    return true;
  }

  /// Forgets all keys so far.
  __device__ void restart() {
    for (int r = 0; r < 2; ++r) {
      sums_[r] = 0;
      tops_[r] = -INFINITY;
      bases_[r] = -FLT_MAX;
    }
  }

  __device__ RowTotals totals(int r) const {
    float sum = sums_[r] + __shfl_xor_sync(~0U, sums_[r], 1);
    sum += __shfl_xor_sync(~0U, sum, 2);
    const float top = row_top(r) * scales_[r];
    const float unit = Weights::shift(bases_[r], top);
    return {{top, sum * unit}, unit};
  }

 private:
  __device__ float weight(float score, int r, float (&added)[2]) const {
    const float value = quick_exp2(score * scales_[r] - bases_[r]);
    added[r] += value;
    return value;
  }

  __device__ bool is_over(float top, int r) const { return top * scales_[r] - bases_[r] > kMost; }

  __device__ float row_top(int r) const {
    const float top = fmaxf(tops_[r], __shfl_xor_sync(~0U, tops_[r], 1));
    return fmaxf(top, __shfl_xor_sync(~0U, top, 2));
  }

  // A row's bits do not depend on when other rows move.
  __device__ float move_base(int r) {
    const float top = row_top(r);
    const float base = is_over(top, r) ? top * scales_[r] - kBoost : bases_[r];
    const float kept = quick_exp2(bases_[r] - base);
    bases_[r] = base;
    sums_[r] *= kept;
    return kept;
  }

  const Scoring& scoring_;
  bool scales_first_;
  float early_scales_[2];
  float scales_[2];
  float sums_[2];
  float tops_[2] = {-INFINITY, -INFINITY};  // Of this lane's products.
  float bases_[2] = {-FLT_MAX, -FLT_MAX};
};

/// Multiplies each row of sums by its factor.
template <int kCount>
__device__ __forceinline__ void rescale(float (&sums)[kCount], const float (&factors)[2]) {
  for_each_score(sums, [&](float& x, int r) { x *= factors[r]; });
}

}  // namespace nybble::attn
