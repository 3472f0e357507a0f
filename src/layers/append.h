// `append_kv`, on either kind of device.
#pragma once

#include "layers/norm.h"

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
};

/// A team takes one head, and a member four values of each of its halves at a time.
template <class T>
struct Append : AppendHeads {
  static constexpr int kRegisters = 48;
  static constexpr int kScratchWords = 0;
  using Four = Vector<T, 4>;

  template <class Team>
  NYBBLE_HD void prefetch(const Team& team, int64_t index) const {
    const void* norm = set_of(static_cast<int>(index) % heads).norm;
    if (norm != nullptr && team.rank() < half_quads)
      ptx::prefetch_l2(static_cast<const Four*>(norm) + 2 * team.rank());
  }

  template <class Team>
  NYBBLE_HD void operator()(const Team& team, int64_t index) const {
    const int token = static_cast<int>(index) / heads;
    const HeadSet& set = set_of(static_cast<int>(index) % heads);
    const int head = static_cast<int>(index) % heads - set.first;
    const void* source = address_of(set.source, token, head);
    const int slot = *static_cast<const int32_t*>(address_of(slots, token));

    float factor = set.factor;
    if (set.norm != nullptr) {
      float squares = 0;
      NYBBLE_UNROLL_BY(1)
      for (int i = team.rank(); i < half_quads; i += team.size())
        squares += Four::at(source, i).squares() + Four::at(source, half_quads + i).squares();
      factor *= inverse_rms(team.reduce(squares, Plus{}), 8 * half_quads, epsilon);
    }

    NYBBLE_UNROLL_BY(1)
    for (int i = team.rank(); i < half_quads; i += team.size()) {
      float low[4];
      float high[4];
      read(low, set, source, i, factor);
      read(high, set, source, half_quads + i, factor);
      if (set.turns) turn(low, high, address_of(rotations, token), i);
      if (&set == sets) {
        store<T>(address_of(set.target, token, head), i, low, high);
      } else if (slot >= 0 && slot < room) {
        void* target = address_of(set.target, slot / page_size, slot % page_size, head);
        set.target.dtype == DType::kFloat8E4M3 ? store<E4M3>(target, i, low, high)
                                               : store<T>(target, i, low, high);
      }
    }
  }

 private:
  NYBBLE_HD const HeadSet& set_of(int head) const {
    return sets[head >= sets[2].first ? 2 : head >= sets[1].first ? 1 : 0];
  }

  NYBBLE_HD static void read(float (&values)[4], const HeadSet& set, const void* source, int quad,
                             float factor) {
    const Four four = Four::at(source, quad);
    for (int j = 0; j < 4; ++j) values[j] = four[j] * factor;
    if (set.norm == nullptr) return;
    const Four weights = Four::at(set.norm, quad);
    for (int j = 0; j < 4; ++j) values[j] *= weights[j];
  }

  NYBBLE_HD void turn(float (&low)[4], float (&high)[4], const void* rotation, int quad) const {
    const auto cosines = Vector<Float32, 4>::at(rotation, quad);
    const auto sines = Vector<Float32, 4>::at(rotation, half_quads + quad);
    for (int j = 0; j < 4; ++j) {
      const float turned = low[j] * cosines[j] - high[j] * sines[j];
      high[j] = high[j] * cosines[j] + low[j] * sines[j];
      low[j] = turned;
    }
  }

  template <class Stored>
  NYBBLE_HD void store(void* target, int quad, const float (&low)[4],
                       const float (&high)[4]) const {
    Vector<Stored, 4>::store(target, quad, low);
    Vector<Stored, 4>::store(target, half_quads + quad, high);
  }
};

}  // namespace nybble::layers
