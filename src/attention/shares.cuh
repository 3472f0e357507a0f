// Finds a block's share of the work that shares.h describes. Used by a whole warp.
#pragma once

#include "attention/shares.h"
#include "attention/tile_feed.cuh"
#include "device/warp.cuh"

namespace nybble::attn {

/// A unit, or a part of one.
struct Piece {
  KeyRun run;
  Range rows;
  int place = -1;  ///< For a part, where in the workspace it goes.
};

class ShareFinder {
 public:
  __device__ ShareFinder(const Problem& problem, const Shares& shares)
      : problem_(problem), shares_(shares) {}

  /// Calls `visit(piece, part)` for each piece in turn, until that returns false.
  template <class Visit>
  __device__ __forceinline__ void for_each_piece(const Visit& visit) {
    const int count = problem_.sequences.count;
    if (team_ >= shares_.teams) return;
    lengths_ = read_again();
    Entry entry = entry_of(0, lengths_);
    int64_t later = 0;
    later_ = walked_ = {};
#pragma unroll 3
    for (int first = 32; first < count; first += 32)
      later += entry_of(first, later_.add(read(first))).length();
    int64_t after = warp_scan(entry.length());
    const int64_t total = from_lane(after, 31) + (count > 32 ? from_lane(warp_scan(later), 31) : 0);
    stretch_ = max(ceil_div(total, shares_.teams), int64_t{shares_.least_stretch});
    begin_ = team_ * stretch_;

#pragma unroll 1
    for (int first = 32;; first += 32) {
      const int64_t before = after - entry.length();
      unsigned lanes =
          __ballot_sync(~0U, after > max(before, begin_) && before < begin_ + stretch_);
#pragma unroll 1
      for (; lanes != 0; lanes &= lanes - 1) {
        const int source = __ffs(lanes) - 1;
        if (!visit_sequence(from_lane(entry, source), from_lane(before, source), visit)) return;
      }
      const int64_t so_far = from_lane(after, 31);
      if (first >= count || so_far >= begin_ + stretch_) return;
      entry = entry_of(first, walked_.add(read(first)));
      after = so_far + warp_scan(entry.length());
    }
  }

  /// Reads the first lengths again, for `still_holds`.
  __device__ Lengths read_again() const { return read(0); }

  /// Whether all that `for_each_piece` has read so far is still true.
  __device__ __forceinline__ bool still_holds(const Lengths& lengths) const {
    if (team_ >= shares_.teams) return true;
    bool holds = lengths == lengths_;
    Digest now;
#pragma unroll 3
    for (int first = 32; first < problem_.sequences.count; first += 32) {
      now.add(read(first));
      holds = holds && (now.count != walked_.count || now.hash == walked_.hash);
    }
    return __all_sync(~0U, holds && now.hash == later_.hash);
  }

 private:
  // Stands for the lengths that a lane has read beyond the first 32 sequences.
  struct Digest {
    uint64_t hash = 0;
    int count = 0;

    __device__ const Lengths& add(const Lengths& lengths) {
      const auto [a, b, c, d, e, f] = lengths;
      for (const uint2 pair : {make_uint2(a, b), make_uint2(c, d), make_uint2(e, f)}) {
        hash = (hash ^ (pair.x | uint64_t{pair.y} << 32)) * 0x9e3779b97f4a7c15;
        hash ^= hash >> 32;
      }
      ++count;
      return lengths;
    }
  };

  // Each lane takes one of the sequences from `first` on.
  __device__ Lengths read(int first) const {
    return problem_.sequences.read(
        min(first + static_cast<int>(threadIdx.x % 32), problem_.sequences.count - 1));
  }

  struct Entry {
    Sequence sequence;
    int steps = 0;  // That a team takes through the sequence's units.
    int tiles = 0;  // That each counts for.

    __device__ int64_t length() const { return int64_t{steps} * tiles; }
  };

  __device__ __forceinline__ Entry entry_of(int first, const Lengths& lengths) const {
    const int index = first + threadIdx.x % 32;
    const Sequence sequence = problem_.sequences.sequence_of(index, lengths);
    const int rows = problem_.rows(sequence);
    if (index >= problem_.sequences.count || rows == 0 || rows > shares_.most_rows)
      return {sequence};
    const int row_steps = (rows - 1) / shares_.unit_rows / shares_.team_tiles + 1;
    return {sequence, row_steps * shares_.head_groups.value(),
            KeyRun::tiles_of(problem_.keys_of(sequence, {0, rows}), shares_.tile_shift)};
  }

  template <class Visit>
  __device__ __forceinline__ bool visit_sequence(const Entry& entry, int64_t start,
                                                 const Visit& visit) const {
    const int64_t end = begin_ + stretch_;
    int step = 0;
    if (entry.steps > 1 && begin_ > start) step = static_cast<int>((begin_ - start) / entry.tiles);
#pragma unroll 1
    for (start += int64_t{step} * entry.tiles; step < entry.steps && start < end;
         ++step, start += entry.tiles) {
      Piece piece = unit_of(entry, step);
      if (piece.rows.count <= 0 || (!shares_.splits && start < begin_)) continue;
      Part part;
      if (shares_.splits && (start < begin_ || start + entry.tiles > end)) {
        const int first_team = static_cast<int>(start / stretch_);
        part = {static_cast<int>((start + entry.tiles - 1) / stretch_) - first_team + 1,
                team_ - first_team,
                piece.rows,
                entry.sequence.index,
                entry.sequence.queries.first,
                piece.run.kv_head};
        piece.place = 2 * blockIdx.x + (part.index == 0 ? 1 : 0);
        piece.run.cut(max(begin_ - start, int64_t{0}), min(end - start, int64_t{entry.tiles}),
                      entry.tiles, shares_.tile_shift);
      }
      if (!visit(piece, part)) return false;
    }
    return true;
  }

  // Tiles of rows come from the two ends in turn, so that a causal mask leaves stretches equal.
  __device__ __forceinline__ Piece unit_of(const Entry& entry, int step) const {
    const int turn = step / shares_.head_groups;
    const int row_step =
        turn % 2 == 0 ? turn / 2 : entry.steps / shares_.head_groups - 1 - turn / 2;
    const int row = (row_step * shares_.team_tiles.value() + member_ / shares_.team_heads) *
                    shares_.unit_rows.value();
    const Range rows{row, min(shares_.unit_rows.value(), problem_.rows(entry.sequence) - row)};
    const Range keys = rows.count > 0 ? problem_.keys_of(entry.sequence, rows) : Range{};
    const int kv_head =
        step % shares_.head_groups * shares_.team_heads.value() + member_ % shares_.team_heads;
    return {KeyRun::of(entry.sequence, kv_head, keys, shares_.tile_shift), rows};
  }

  const Problem& problem_;
  const Shares& shares_;
  const int team_ = blockIdx.x / shares_.team_size;
  const int member_ = blockIdx.x % shares_.team_size;
  Lengths lengths_;
  Digest later_;   // For the total.
  Digest walked_;  // On the way to the pieces.
  int64_t stretch_ = 0;
  int64_t begin_ = 0;
};

}  // namespace nybble::attn
