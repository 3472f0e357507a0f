// `sample`, on either kind of device. A team (device/team.h) takes one row.
//
// Nothing is sorted. Top-k and top-p each find the lowest score that they keep, some bits at a
// time, from histograms. Those hold integers, whose sums do not depend on the order of the
// additions.
#pragma once

#include "device/team.h"
#include "layers/vector.h"
#include "numbers/quick_math.h"
#include "nybble/decoder.h"
#include "runtime/dispatch.h"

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

/// What a team's `find_crossing(wanted, fill)` gives. Each member's `fill(add)` calls `add(digit,
/// amount)`, and the amounts are then summed from the largest digit down.
struct Crossing {
  uint32_t digit;  ///< At which they reach `wanted`, or else 0.
  uint32_t above;  ///< The sum before it.
};

/// Integers in the order of the floats, with NaN last.
NYBBLE_HD uint32_t key_of(float score) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);  // Which makes -0 positive.

#ifdef __CUDA_ARCH__
  return std::isnan(score) ? UINT32_MAX : bits >> 31 != 0 ? ~bits : bits | 1U << 31;
#else  // A branch on the sign would be mispredicted.
  return std::isnan(score) ? UINT32_MAX : bits ^ (-(bits >> 31) | 1U << 31);
#endif
}

NYBBLE_HD float score_of(uint32_t key) {
  return std::bit_cast<float>(key >> 31 != 0 ? key ^ 1U << 31 : ~key);
}

/// The largest key among some tokens, and the first token that has it.
class Winner {
 public:
  /// Tokens come in rising order.
  NYBBLE_HD void offer(uint32_t key, int token) {
    if (key <= key_) return;
    key_ = key;
    token_ = token;
  }

  template <class Team>
  NYBBLE_HD Winner of(const Team& team) const {
    const uint64_t best = team.reduce(uint64_t{key_} << 32 | ~static_cast<uint32_t>(token_),
                                      [](uint64_t a, uint64_t b) { return larger(a, b); });
    Winner winner;
    winner.offer(best >> 32, static_cast<int>(~best));
    return winner;
  }

  NYBBLE_HD uint32_t key() const { return key_; }
  NYBBLE_HD int token() const { return token_; }

 private:
  uint32_t key_ = 0;
  int token_ = 0;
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
  NYBBLE_HD int pick() {
    Winner best_vector;
    for_each_vector([&](const Scores& scores, int index) {
      float top = scores[0];
      for (const float score : scores) top = at_least(score, top);
      best_vector.offer(key_of(top), index);
    });
    own_top_ = best_vector.key();
    Winner own;
    if (own_top_ > 0) {
      const int index = best_vector.token();
      const Scores scores =
          job_.marks.data == nullptr ? scores_of(load<false>(index)) : scores_of(load<true>(index));
      for (int j = 0; j < kWidth; ++j) own.offer(key_of(scores[j]), index * kWidth + j);
    }
    const Winner top = own.of(team_);
    top_score_ = score_of(top.key());
    if (job_.noise.data == nullptr || !std::isfinite(top_score_)) return top.token();
    if (job_.top_k > 0) keep_top_k();
    if (job_.top_p < 1) keep_top_p();

    return draw(top);
  }

  using Scores = std::array<float, kWidth>;

  struct Loaded {
    Vector<T, kWidth> logits;
    Vector<uint8_t, kWidth> marks;
  };

  template <bool kMarked>
  NYBBLE_HD Loaded load(int index) const {
    Loaded loaded{Vector<T, kWidth>::at(address_of(job_.logits, row_), index), {}};
    if constexpr (kMarked) loaded.marks = loaded.marks.at(address_of(job_.marks, row_), index);
    return loaded;
  }

  NYBBLE_HD Scores scores_of(const Loaded& loaded) const {
    Scores scores;
    for (int j = 0; j < kWidth; ++j) scores[j] = loaded.logits[j];
    bool has_marks = false;
    for (const auto word : loaded.marks.words) has_marks |= word != 0;
    if (has_marks) {
      for (int j = 0; j < kWidth; ++j) scores[j] = marked(scores[j], loaded.marks.element(j));
    }
    return scores;
  }

  // Calls `visit(scores, index)` for this member's vectors.
  template <class Visit>
  NYBBLE_HD void for_each_vector(const Visit& visit) const {
    job_.marks.data == nullptr ? scan<false>(visit) : scan<true>(visit);
  }

  template <bool kMarked, class Visit>
  NYBBLE_HD void scan(const Visit& visit) const {
    constexpr int kInFlight = kWidth == 1 ? 8 : sizeof(T) == 2 ? 4 : 2;  // Loads, on a GPU.
    constexpr int kAhead = std::is_base_of_v<SoloTeam, Team> ? 1 : kInFlight;
    const int vectors = static_cast<int>(job_.logits.shape[1]) / kWidth;
    NYBBLE_UNROLL_BY(1)
    for (int first = team_.rank(); first < vectors; first += kAhead * team_.size()) {
      Loaded loaded[kAhead];
      NYBBLE_UNROLL
      for (int i = 0; i < kAhead; ++i)
        loaded[i] = load<kMarked>(smaller(first + i * team_.size(), vectors - 1));
      NYBBLE_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        const int index = first + i * team_.size();
        if (index < vectors) visit(scores_of(loaded[i]), index);
      }
    }
  }

  // Calls `visit(scores, index, floor)` for those with a token that is still kept. Such a token's
  // score is not below the floor, which may be NaN.
  template <class Visit>
  NYBBLE_HD void for_each_kept_vector(const Visit& visit) const {
    if (own_top_ < least_) return;
    const float floor = score_of(least_);
    for_each_vector([&](const Scores& scores, int index) {
      bool are_lower = true;
      for (const float score : scores) are_lower &= score < floor;
      if (!are_lower) visit(scores, index, floor);
    });
  }

  // Calls `visit(score)` for each such token.
  template <class Visit>
  NYBBLE_HD void for_each_kept(const Visit& visit) const {
    for_each_kept_vector([&](const Scores& scores, int /*index*/, float floor) {
      NYBBLE_UNROLL
      for (const float score : scores) {
        if (!(score < floor)) visit(score);
      }
    });
  }

  // Noise that is not above 0 still gives a token that is kept: the `top` one, if no other.
  NYBBLE_HD int draw(Winner top) const {
    float best = 0;
    int token = 0;
    for_each_kept_vector([&](const Scores& scores, int index, float floor) {
      const auto noise = Vector<Float32, kWidth>::at(address_of(job_.noise, row_), index);
      NYBBLE_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        const float ratio = weight_of(scores[j]) * quick_reciprocal(noise[j]);
        const bool wins = ratio > best && !(scores[j] < floor);
        best = wins ? ratio : best;
        token = wins ? index * kWidth + j : token;
      }
    });
    Winner own;
    own.offer(std::bit_cast<uint32_t>(best), token);
    const Winner drawn = own.of(team_);
    return (drawn.key() > 0 ? drawn : top).token();
  }

  NYBBLE_HD float marked(float logit, unsigned mark) const {
    if ((mark & SampleOptions::kBanned) != 0) return -INFINITY;
    if ((mark & SampleOptions::kRepeated) == 0) return logit;
    return logit < 0 ? logit * job_.penalty : logit * job_.inverse_penalty;
  }

  NYBBLE_HD float weight_of(float score) const {
    return quick_exp2((score - top_score_) * job_.slope);
  }

  NYBBLE_HD void keep_top_k() {
    // The k-th best of the members' best is a floor, which keeps most tokens out of the histograms.
    if (job_.top_k <= static_cast<uint32_t>(team_.size()))
      least_ = cut(job_.top_k, 1, [&](const auto& add) { add(own_top_, 1); });
    least_ = cut(job_.top_k, rounds(), [&](const auto& add) {
      for_each_kept([&](float score) { add(key_of(score), 1); });
    });
  }

  NYBBLE_HD void keep_top_p() {
    constexpr float kWhole = 0x1p31F;
    float sum = 0;
    float lost = 0;  // One thread may add up a whole row.
    for_each_kept([&](float score) {
      const float term = weight_of(score) - lost;
      lost = sum + term - sum - term;
      sum += term;
    });
    const float unit = kWhole / team_.reduce(sum, Plus{});
    // Even a whole vocabulary of tokens below this would weigh too little to be kept.
    const float least_weight = (1 - job_.top_p) / static_cast<float>(2 * job_.logits.shape[1]);
    least_ = larger(least_, key_of(top_score_ + quick_log2(least_weight) / job_.slope));
    const uint32_t wanted = larger(static_cast<uint32_t>(job_.top_p * kWhole), 1);
    least_ = larger(least_, cut(wanted, rounds(), [&](const auto& add) {
                      for_each_kept([&](float score) {
                        add(key_of(score), static_cast<uint32_t>(rintf(weight_of(score) * unit)));
                      });
                    }));
  }

  // That tell all scores apart.
  NYBBLE_HD int rounds() const { return sizeof(T) == 2 && job_.penalty == 1 ? 2 : 3; }

  // The largest key from which on the amounts add up to `wanted`, or 0 if there is none.
  // `for_each(add)` calls `add(key, amount)`.
  template <class ForEach>
  NYBBLE_HD uint32_t cut(uint32_t wanted, int round_count, const ForEach& for_each) const {
    uint32_t found = 0;
    NYBBLE_UNROLL_BY(1)
    for (int round = 0; round < round_count; ++round) {
      const int shift = larger(32 - kDigitBits * (round + 1), 0);
      const uint32_t known = ~(UINT32_MAX >> (kDigitBits * round));
      const Crossing crossing = team_.find_crossing(wanted, [&](const auto& add) {
        for_each([&](uint32_t key, uint32_t amount) {
          if ((key & known) == found && amount > 0) add((key - found) >> shift, amount);
        });
      });
      found |= crossing.digit << shift;
      wanted -= crossing.above;
    }
    return found;
  }

  const SampleRows& job_;
  const Team& team_;
  int64_t row_;
  uint32_t least_ = 0;  // Of the keys that are kept.
  uint32_t own_top_ = UINT32_MAX;
  float top_score_ = 0;
};

/// Calls `function.operator()<T, kWidth>()` with the RowSampler's on a GPU.
template <class Function>
void dispatch_sampler(const SampleRows& rows, const Function& function) {
  const int width = has_vector_rows({rows.logits, rows.marks, rows.noise}) ? kRowWidth : 1;
  dispatch<1, kRowWidth>(width, [&](auto chosen) {
    dispatch_float(rows.logits.dtype,
                   [&]<class T>() { function.template operator()<T, decltype(chosen)::value>(); });
  });
}

void launch_sample(const SampleRows& rows, Stream stream);

}  // namespace nybble::layers
