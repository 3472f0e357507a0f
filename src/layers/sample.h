// `sample`, on either kind of device. A team (device/team.h) takes one row.
//
// Nothing is sorted. Top-k finds the lowest score that it keeps from histograms. Top-p draws a
// token as if it kept all, then weighs the tokens above that one. If they are too many, the best of
// them is tried next.
#pragma once

#include <climits>
#include <utility>

#include "device/team.h"
#include "layers/vector.h"
#include "numbers/quick_math.h"
#include "nybble/decoder.h"

namespace nybble::layers {

struct SampleRows {
  TensorView logits;
  TensorView marks;  ///< Perhaps without data, as is `noise`.
  TensorView noise;
  MutableTensorView tokens;
  float penalty = 1;
  float inverse_penalty = 1;
  float slope = 1;  ///< From a score to the log2 of its weight.
  uint32_t top_k = 0;
  float top_p = 1;
};

inline constexpr int kDigitBits = 11;
inline constexpr int kDigits = 1 << kDigitBits;

/// What a team's `find_crossing(wanted, fill)` gives. Each member's `fill(count)` calls
/// `count(digit)`, and the counts are then summed from the largest digit down.
struct Crossing {
  uint32_t digit;  ///< At which they reach `wanted`, or else 0.
  uint32_t above;  ///< The sum before it.
};

/// Integers in the order of the floats, with NaN last.
NYBBLE_HD uint32_t key_of(float score) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);  // Which makes -0 positive.
  return (bits ^ (-(bits >> 31) | 1U << 31)) | -uint32_t{std::isnan(score)};
}

NYBBLE_HD float score_of(uint32_t key) {
  return std::bit_cast<float>(key >> 31 != 0 ? key ^ 1U << 31 : ~key);
}

// What passes over some tokens find. A team's `gather` adds them up, in any order.

struct alignas(16) Top {
  uint32_t key = 0;
  int token = INT_MAX;          ///< The first that has the largest key.
  uint32_t least = UINT32_MAX;  ///< Top-k keeps no lower key.
  uint32_t unused = 0;          ///< Members exchange 16 bytes.

  NYBBLE_HD Top operator+(const Top& other) const {
    const bool wins = key > other.key || (key == other.key && token < other.token);
    return {larger(key, other.key), wins ? token : other.token, smaller(least, other.least)};
  }
};

struct alignas(16) Draw {
  float ratio = 0;  ///< The largest, of weight to noise.
  int token = 0;    ///< The first that has it.
  float score = 0;  ///< That token's.
  float mass = 0;   ///< The weights of all.

  NYBBLE_HD Draw operator+(const Draw& other) const {
    const bool wins = ratio > other.ratio || (ratio == other.ratio && token < other.token);
    return {wins ? ratio : other.ratio, wins ? token : other.token, wins ? score : other.score,
            mass + other.mass};
  }
};

template <class T, int kWidth, class Team>
class RowSampler {
 public:
  NYBBLE_HD RowSampler(const SampleRows& job, const Team& team, int64_t row)
      : job_(job), team_(team), row_(row) {}

  NYBBLE_HD void run() {
    const int token = pick();
    if (team_.rank() == 0) *static_cast<int32_t*>(address_of(job_.tokens, row_)) = token;
  }

 private:
  static constexpr bool kIsSolo = std::is_base_of_v<SoloTeam, Team>;
  using Scores = std::array<float, kWidth>;
  using Noise = Vector<Float32, kWidth>;

  struct Loaded {
    Vector<T, kWidth> logits;
    Vector<uint8_t, kWidth> marks;
    Noise noise;
  };

  NYBBLE_HD int vocabulary() const { return static_cast<int>(job_.logits.shape[1]); }

  NYBBLE_HD int pick() {
    const Top top = find_top();
    top_score_ = score_of(top.key);
    if (job_.noise.data == nullptr || !std::isfinite(top_score_)) return top.token;
    const Draw drawn = draw(job_.top_k > 0 ? kth_key(top) : 0, top.key);
    return drawn.ratio > 0 ? drawn.token : top.token;  // Noise may not be above 0.
  }

  NYBBLE_HD Top find_top() {
    // If each of k sets of tokens has a key, the lowest of those is not above the k-th. A set is
    // that of some members or, on the CPU, a stretch of vectors.
    const int stretch = kIsSolo && job_.top_k > 0 ? vocabulary() / kWidth / job_.top_k : 0;
    uint32_t least = stretch > 0 ? UINT32_MAX : 0;
    uint32_t stretch_top = 0;
    int stretch_end = stretch - 1;
    int best = 0;
    for_each_vector<false>([&](const Scores& scores, const Noise& /*noise*/, int index) {
      const uint32_t top = top_key(scores);
      best = top > own_top_ ? index : best;
      own_top_ = larger(own_top_, top);
      stretch_top = larger(stretch_top, top);
      if (stretch > 0 && index == stretch_end) {
        least = smaller(least, std::exchange(stretch_top, 0));
        stretch_end += stretch;
      }
    });
    const Scores scores = job_.marks.data == nullptr ? scores_of(load<false, false>(best))
                                                     : scores_of(load<true, false>(best));
    Top own{own_top_, 0, least};
    for (int j = kWidth - 1; j >= 0; --j)
      own.token = key_of(scores[j]) == own_top_ ? best * kWidth + j : own.token;

    if constexpr (!kIsSolo) {
      if (job_.top_k > 0 && job_.top_k <= team_.size())
        own.least = team_.top_of_set(own_top_, job_.top_k);
    }
    return team_.gather(own);
  }

  NYBBLE_HD static uint32_t top_key(const Scores& scores) {
    if constexpr (kIsSolo) {  // Compilers vectorise only this form.
      uint32_t top = 0;
      for (const float score : scores) top = larger(top, key_of(score));
      return top;
    } else {
      float top = scores[0];
      for (const float score : scores) top = at_least(score, top);
      return key_of(top);
    }
  }

  // Each histogram narrows the keys that it may be, from `least` to `least + span`.
  NYBBLE_HD uint32_t kth_key(const Top& top) const {
    constexpr int kUnusedBits = sizeof(T) == 4 ? 0 : std::is_same_v<T, Float16> ? 13 : 16;
    const int last_shift = job_.penalty == 1 ? kUnusedBits : 0;
    uint32_t least = top.least >> last_shift << last_shift;
    uint32_t wanted = job_.top_k;
    NYBBLE_UNROLL_BY(1)
    for (uint32_t span = top.key - least; span >> last_shift != 0;) {
      const int shift = larger(32 - std::countl_zero(span) - kDigitBits, last_shift);
      const Crossing crossing = team_.find_crossing(wanted, [&](const auto& count) {
        for_each_vector_from<false>(
            least, [&](const Scores& scores, const Noise& /*noise*/, int /*index*/) {
              NYBBLE_UNROLL
              for (const float score : scores) {
                const uint32_t key = key_of(score);
                if (key >= least && key - least <= span) count((key - least) >> shift);
              }
            });
      });
      least += crossing.digit << shift;
      wanted -= crossing.above;
      span = (1U << shift) - 1;
    }
    return least;
  }

  // With fresh noise, about `1 - log(top_p)` tokens are tried. Other noise could take one for each
  // score, so later passes halve the keys that are in doubt.
  NYBBLE_HD Draw draw(uint32_t least, uint32_t kept) const {
    constexpr int kTries = 8;
    Draw drawn;
    float wanted = 0;
    NYBBLE_UNROLL_BY(1)
    for (int pass = 0; pass <= kTries + 32; ++pass) {
      const Draw above = draw_from(least);
      if (pass == 0) wanted = job_.top_p * above.mass;
      if (above.mass < wanted) {
        kept = least - 1;
      } else {
        drawn = above;
      }
      const uint32_t key = key_of(drawn.score);
      if (job_.top_p == 1 || !(drawn.ratio > 0) || key >= kept) break;
      least = key + 1 + (pass < kTries ? 0 : (kept - key) / 2);
    }
    return drawn;
  }

  // Among the tokens whose keys are not below `least`.
  NYBBLE_HD Draw draw_from(uint32_t least) const {
    const float floor = score_of(least);  // Which may be NaN.
    Draw own;
    std::conditional_t<kIsSolo, double, float> mass = 0;
    for_each_vector_from<true>(least, [&](const Scores& scores, const Noise& noise, int index) {
      Scores ratios;
      float sum = 0;
      int wins = 0;
#ifndef __CUDACC__
#pragma omp simd reduction(+ : sum, wins)
#endif
      for (int j = 0; j < kWidth; ++j) {
        const float weight = quick_exp2((scores[j] - top_score_) * job_.slope);
        const float kept = scores[j] < floor ? 0 : weight;
        ratios[j] = kept * quick_reciprocal(noise[j]);
        sum += kept;
        wins += ratios[j] > own.ratio ? 1 : 0;
      }
      mass += sum;
      if (kIsSolo && wins == 0) return;
      for (int j = 0; j < kWidth; ++j) {
        if (ratios[j] > own.ratio) own = {ratios[j], index * kWidth + j, scores[j]};
      }
    });
    own.mass = static_cast<float>(mass);
    return team_.gather(own);
  }

  template <bool kMarked, bool kNoisy>
  NYBBLE_HD Loaded load(int index) const {
    Loaded loaded;
    loaded.marks = {};
    // On the CPU, rows need not be aligned, or whole vectors.
    const int count = kIsSolo ? smaller(vocabulary() - index * kWidth, kWidth) : kWidth;
    const auto read = [&](auto& vector, const TensorView& view) {
      const void* row = address_of(view, row_);
      kIsSolo ? vector.read(row, index, count) : void(vector = vector.at(row, index));
    };
    read(loaded.logits, job_.logits);
    if constexpr (kMarked) read(loaded.marks, job_.marks);
    if constexpr (kNoisy) read(loaded.noise, job_.noise);
    for (int j = count; j < kWidth; ++j) loaded.marks.words[j] = SampleOptions::kBanned;
    return loaded;
  }

  NYBBLE_HD Scores scores_of(const Loaded& loaded) const {
    Scores scores;
    for (int j = 0; j < kWidth; ++j) scores[j] = loaded.logits[j];
    uint32_t any_marks = 0;
    for (const auto word : loaded.marks.words) any_marks |= word;
    if (any_marks != 0) {
      for (int j = 0; j < kWidth; ++j) scores[j] = marked(scores[j], loaded.marks.element(j));
    }
    return scores;
  }

  NYBBLE_HD float marked(float logit, unsigned mark) const {
    if ((mark & SampleOptions::kBanned) != 0) return -INFINITY;
    if ((mark & SampleOptions::kRepeated) == 0) return logit;
    return logit < 0 ? logit * job_.penalty : logit * job_.inverse_penalty;
  }

  // Calls `visit(scores, noise, index)` for this member's vectors.
  template <bool kNoisy, class Visit>
  NYBBLE_HD void for_each_vector(const Visit& visit) const {
    job_.marks.data == nullptr ? scan<false, kNoisy>(visit) : scan<true, kNoisy>(visit);
  }

  // The same, less those in which all keys are below `least`.
  template <bool kNoisy, class Visit>
  NYBBLE_HD void for_each_vector_from(uint32_t least, const Visit& visit) const {
    if (own_top_ < least) return;
    for_each_vector<kNoisy>([&](const Scores& scores, const Noise& noise, int index) {
      if (top_key(scores) >= least) visit(scores, noise, index);
    });
  }

  template <bool kMarked, bool kNoisy, class Visit>
  NYBBLE_HD void scan(const Visit& visit) const {
    constexpr int kAhead = kIsSolo ? 1 : kWidth == 1 ? 8 : sizeof(T) == 2 && !kNoisy ? 4 : 2;
    const int vectors = ceil_div(vocabulary(), kWidth);
    NYBBLE_UNROLL_BY(1)
    for (int first = team_.rank(); first < vectors; first += kAhead * team_.size()) {
      Loaded loaded[kAhead];
      NYBBLE_UNROLL
      for (int i = 0; i < kAhead; ++i)
        loaded[i] = load<kMarked, kNoisy>(smaller(first + i * team_.size(), vectors - 1));
      NYBBLE_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        const int index = first + i * team_.size();
        if (index < vectors) visit(scores_of(loaded[i]), loaded[i].noise, index);
      }
    }
  }

  const SampleRows& job_;
  const Team& team_;
  int64_t row_;
  uint32_t own_top_ = 0;  // The largest key of this member.
  float top_score_ = 0;
};

void launch_sample(const SampleRows& rows, Stream stream);

}  // namespace nybble::layers
