// `append_kv`, on either kind of device.
#pragma once

#include "layers/norm.h"
#include "nybble/decoder.h"

namespace nybble::layers {

/// The heads of q, k or v, and what is done with them.
struct HeadSet {
  TensorView source;
  MutableTensorView target;  ///< For q, the source.
  const void* norm = nullptr;
  float factor = 1;
  int first = 0;  ///< Among all of a token's heads.
  bool turns = false;
};

struct AppendHeads {
  HeadSet sets[3];  ///< q, k and v.
  TensorView slots;
  TensorView rotations;
  float epsilon = 0;
  Divisor heads;  ///< Of all three.
  Divisor page_size;
  int64_t room = 0;  ///< The cache's slots.
  int half_quads = 0;

  /// Checks the arguments of `append_kv`.
  static AppendHeads of(const TensorView& k, const TensorView& v, const MutableTensorView& k_cache,
                        const MutableTensorView& v_cache, const TensorView& slots,
                        const AppendOptions& options);

  void run(Stream stream) const;
};

/// A team takes one head, and a member four values of each of its halves at a time.
template <class T>
struct Append : AppendHeads {
  static constexpr int kRegisters = 64;
  using Four = Vector<T, 4>;

  template <class Team>
  NYBBLE_HD void prefetch(const Team& team, int64_t index) const {
    const void* norm = set_of(static_cast<int>(index) % heads).norm;
    if (norm != nullptr && team.rank() < half_quads)
      ptx::prefetch_l2(static_cast<const Four*>(norm) + 2 * team.rank());
  }

  template <class Team>
  NYBBLE_HD void operator()(const Team& team, int64_t index) const {
    const int head = static_cast<int>(index) % heads;
    const bool is_narrow = set_of(head).target.dtype == DType::kFloat8E4M3;
    transform(team, static_cast<int>(index) / heads, head,
              [&](void* target, int quad, const float (&four)[4]) {
                if (target == nullptr) return;
                is_narrow ? Vector<E4M3, 4>::store(target, quad, four)
                          : Four::store(target, quad, four);
              });
  }

  /// Calls `put(target, quad, values)` for each four results. `target` is where the head belongs,
  /// or null. Returns the token's slot.
  template <class Team, class Put>
  NYBBLE_HD int transform(const Team& team, int token, int any_head, const Put& put) const {
    const HeadSet& set = set_of(any_head);
    const int head = any_head - set.first;
    const int slot = *static_cast<const int32_t*>(address_of(slots, token));
    // On a GPU a member has no more than this, and all its loads are in flight together.
    const Operands first = load(set, token, head, smaller(team.rank(), half_quads - 1));
    const auto for_each_quad = [&](const auto& function) {
      if (team.rank() < half_quads) function(team.rank(), first);
      if constexpr (std::is_same_v<Team, SoloTeam>) {
        for (int i = 1; i < half_quads; ++i) function(i, load(set, token, head, i));
      }
    };

    float factor = set.factor;
    if (set.norm != nullptr) {
      float squares = 0;
      for_each_quad([&](int /*quad*/, const Operands& own) {
        squares += own.values[0].squares() + own.values[1].squares();
      });
      factor *= inverse_rms(team.reduce(squares, Plus{}), 8 * half_quads, epsilon);
    }

    void* target = nullptr;
    if (&set == sets) {
      target = address_of(set.target, token, head);
    } else if (slot >= 0 && slot < room) {
      target = address_of(set.target, slot / page_size, slot % page_size, head);
    }
    for_each_quad([&](int quad, const Operands& own) {
      float halves[2][4];
      for (int i = 0; i < 8; ++i) {
        halves[i / 4][i % 4] = own.values[i / 4][i % 4] * factor *
                               (set.norm != nullptr ? own.weights[i / 4][i % 4] : 1);
      }
      if (set.turns) turn(halves[0], halves[1], own.rotation[0], own.rotation[1]);
      put(target, quad, halves[0]);
      put(target, half_quads + quad, halves[1]);
    });
    return slot;
  }

 private:
  using Floats = Vector<Float32, 4>;

  // For four places in each half of a head.
  struct Operands {
    Four values[2];
    Four weights[2];
    Floats rotation[2];
  };

  NYBBLE_HD const HeadSet& set_of(int head) const {
    return sets[head >= sets[2].first ? 2 : head >= sets[1].first ? 1 : 0];
  }

  NYBBLE_HD Operands load(const HeadSet& set, int token, int head, int quad) const {
    Operands operands;
    for (int half = 0; half < 2; ++half, quad += half_quads) {
      operands.values[half] = Four::at_if(true, address_of(set.source, token, head), quad);
      operands.weights[half] = Four::at_if(set.norm != nullptr, set.norm, quad);
      operands.rotation[half] = Floats::at_if(set.turns, address_of(rotations, token), quad);
    }
    return operands;
  }

  NYBBLE_HD static void turn(float (&low)[4], float (&high)[4], const Floats& cosines,
                             const Floats& sines) {
    for (int j = 0; j < 4; ++j) {
      const float turned = fmaf(low[j], cosines[j], -high[j] * sines[j]);
      high[j] = fmaf(high[j], cosines[j], low[j] * sines[j]);
      low[j] = turned;
    }
  }
};

}  // namespace nybble::layers
