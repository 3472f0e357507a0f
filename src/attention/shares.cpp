#include "attention/shares.h"

#include <algorithm>
#include <bit>

namespace nybble::attn {
namespace {

// Whether so few blocks still keep the memory busy.
bool are_enough(int64_t used, int blocks) { return 16 * used >= 15 * int64_t{blocks}; }

// Splitting costs a second kernel, which takes about as long as this many tiles.
constexpr int kUnsplitTiles = 3;

}  // namespace

Shares Shares::of(const Problem& problem, int blocks, int unit_rows, int tile_keys, int most_rows,
                  bool may_split) {
  const int rows = std::clamp(problem.max_q_len * problem.group.value(), 1, most_rows);
  const int row_tiles = ceil_div(rows, unit_rows);
  const bool is_even = !problem.sequences.q_starts || problem.max_q_len == 1;
  const auto largest_divisor = [&](int count, int team_size) {
    int size = std::min(count, blocks / team_size);
    while (count % size != 0 || !are_enough(blocks - blocks % (team_size * size), blocks)) --size;
    return size;
  };
  const int team_tiles = is_even && row_tiles <= 8 ? largest_divisor(row_tiles, 1) : 1;
  const int team_heads = largest_divisor(problem.kv_heads, team_tiles);

  // Equal lengths then need no cut, or only those that the blocks require.
  const int team_size = team_tiles * team_heads;
  const int64_t units =
      int64_t{problem.sequences.count} * (problem.kv_heads / team_heads) * (row_tiles / team_tiles);
  int teams = blocks / team_size;
  for (int fewer = teams; are_enough(int64_t{fewer} * team_size, blocks); --fewer) {
    if (units % fewer != 0 && fewer % units != 0) continue;
    teams = fewer;
    break;
  }

  const int64_t longest = std::min<int64_t>(problem.sequences.kv_room,
                                            int64_t{problem.sequences.window} + problem.max_q_len);
  return {blocks,
          teams,
          Divisor(team_size),
          Divisor(team_heads),
          Divisor(team_tiles),
          Divisor(problem.kv_heads / team_heads),
          Divisor(unit_rows),
          std::countr_zero(static_cast<unsigned>(tile_keys)),
          most_rows,
          may_split && longest > int64_t{kUnsplitTiles} * tile_keys};
}

}  // namespace nybble::attn
