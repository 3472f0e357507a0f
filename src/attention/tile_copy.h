// How rows of queries, keys and values get to shared memory, where they are slabs (device/slabs.h).
#pragma once

#include "attention/problem.h"
#include "device/slabs.h"
#include "runtime/tensor_map.h"

namespace nybble::attn {

struct QueryCopy {
  int piece_bytes = 0;  ///< In one copy by a lane: 16, or 8 where rows are not aligned to more.
  bool has_map = false;
  CUtensorMap map{};  ///< [column][head][token][sequence]. A box is one slab of 64 rows.

  static QueryCopy of(const Problem& problem, bool has_tensor_copies);
};

struct TileCopy {
  int piece_bytes = 0;
  int run_shift = 0;  ///< log2 of the keys of a tile that share a page.
  bool has_map = false;
  CUtensorMap map{};  ///< [column][token][head][page or sequence]. A box is one slab of such a run.

  static TileCopy of(const Problem& problem, const Cache& cache, int tile_keys,
                     bool has_tensor_copies);
};

}  // namespace nybble::attn
