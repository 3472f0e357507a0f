// How the decode kernels divide a batch, from lengths that only they can read.
//
// A unit is a tile of rows of one KV head of one sequence. Blocks form teams, whose members take
// different units of a sequence side by side, so that they read the same pages at the same time.
// The tiles of keys of all units lie in one line, and each team takes an equal stretch of it. Where
// a stretch cuts a unit, each part leaves its sums in the workspace, and a second kernel merges
// them.
#pragma once

#include "attention/problem.h"
#include "runtime/gpu.h"

namespace nybble::attn {

inline constexpr int kMaxUnitRows = 64;

/// Tells the second kernel about a part. A decode kernel's block has two: one that starts inside
/// its unit, and one that starts with its unit and ends inside it. The prefill kernel's has one.
struct alignas(16) Part {
  int count = 0;  ///< The parts of its unit, or 0 if the block has no such part.
  int index = 0;
  Range rows;
  int sequence = 0;
  int first_token = 0;
  int kv_head = 0;
  int unused = 0;  ///< In place of padding, as in Sequence.
};

struct Shares {
  int blocks = 0;  ///< Those beyond the teams keep their SMs from taking two of the next kernel's.
  int teams = 0;
  Divisor team_size;
  Divisor team_heads;   ///< The KV heads that a team takes side by side.
  Divisor team_tiles;   ///< The same for tiles of rows.
  Divisor head_groups;  ///< `kv_heads / team_heads`
  Divisor unit_rows;
  int tile_shift = 0;       ///< log2 of the keys in a tile.
  int most_rows = INT_MAX;  ///< Sequences with more are left to the prefill kernel.
  bool splits = false;      ///< Whether units may be cut. If not, they go with their first tile.
  int least_stretch = 1;    ///< In tiles.

  NYBBLE_HD int tile_keys() const { return 1 << tile_shift; }

  static Shares of(const Problem& problem, int blocks, int unit_rows, int tile_keys, int most_rows,
                   bool may_split);
};

/// The workspace: all Parts, then for each of them its rows' Weights and its rows' sums.
struct PartStore {
  char* data = nullptr;
  int places = 0;
  int block_places = 0;
  int rows = 0;
  int cols = 0;

  NYBBLE_HD Part* parts() const { return reinterpret_cast<Part*>(data); }

  NYBBLE_HD float* weights(int place, int row) const {
    return reinterpret_cast<float*>(parts() + places) + place * place_floats() + 2 * row;
  }

  NYBBLE_HD float* sums(int place, int row) const { return weights(place, rows) + row * cols; }

#ifdef __CUDACC__
  __device__ void put(int place, int row, Weights all) const {
    *reinterpret_cast<Weights*>(weights(place, row)) = all;
  }

  __device__ void put(int place, int row, int col, const float (&four)[4]) const {
    *reinterpret_cast<float4*>(sums(place, row) + col) = {four[0], four[1], four[2], four[3]};
  }

  __device__ void put(int place, int row, int col, const Partial& part) const {
    put(place, row, col, part.values);
    if (col == 0) put(place, row, part.weights);
  }

  __device__ Partial get(int place, int row, int col) const {
    const float2 two = __ldcg(reinterpret_cast<const float2*>(weights(place, row)));
    const float4 four = __ldcg(reinterpret_cast<const float4*>(sums(place, row) + col));
    return {{two.x, two.y}, {four.x, four.y, four.z, four.w}};
  }
#endif

  NYBBLE_HD int place_floats() const { return rows * (2 + cols); }
  int64_t bytes() const { return places * static_cast<int64_t>(sizeof(Part) + 4 * place_floats()); }
};

/// No plan needs more.
inline int64_t workspace_bytes(int dv, const GpuInfo& gpu) {
  // Two blocks share an SM only with fewer rows or columns than one can have.
  return PartStore{nullptr, 4 * gpu.sms, 2, dv > 128 ? kMaxUnitRows / 2 : kMaxUnitRows, dv}.bytes();
}

}  // namespace nybble::attn
