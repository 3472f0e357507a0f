#include "attention/tile_copy.h"

#include <algorithm>
#include <bit>

#include "runtime/gpu.h"

namespace nybble::attn {

namespace {

int piece_bytes_of(const Heads& heads, int row_bytes) {
  const auto bits = reinterpret_cast<int64_t>(heads.data) | heads.outer_stride |
                    heads.token_stride | heads.head_stride | row_bytes;
  return bits % 16 == 0 ? 16 : 8;
}

// Whether a tensor map can have this dimension.
bool suits(int count, int64_t stride) {
  return count == 1 || (count > 1 && stride > 0 && stride < kCopyStrideLimit);
}

MappedDimension dimension(int count, int64_t stride, int box) {
  return {count, std::max<int64_t>(stride, 16), box};
}

}  // namespace

QueryCopy QueryCopy::of(const Problem& problem, bool has_tensor_copies) {
  constexpr int kRows = 64;
  const Heads& q = problem.q;
  const int size = size_of(problem.q_dtype);
  QueryCopy copy{piece_bytes_of(q, problem.d * size)};
  const int group = problem.group.value();
  const int box_heads = std::min(group, kRows);
  const int heads = group * problem.kv_heads;
  const int tokens = problem.sequences.q_room;
  const int outer = problem.sequences.q_starts ? 1 : problem.sequences.count;
  copy.has_map = has_tensor_copies && copy.piece_bytes == 16 && kRows % box_heads == 0 &&
                 group % box_heads == 0 && tokens >= kRows / box_heads &&
                 suits(heads, q.head_stride) && suits(tokens, q.token_stride) &&
                 suits(outer, q.outer_stride);
  if (!copy.has_map) return copy;
  copy.map = make_tensor_map(q.data, size,
                             {{problem.d, size, kSlabRowBytes / size},
                              dimension(heads, q.head_stride, box_heads),
                              dimension(tokens, q.token_stride, kRows / box_heads),
                              dimension(outer, q.outer_stride, 1)});
  return copy;
}

TileCopy TileCopy::of(const Problem& problem, const Cache& cache, int tile_keys,
                      bool has_tensor_copies) {
  const Heads& heads = cache.heads;
  TileCopy copy{piece_bytes_of(heads, cache.row_bytes),
                std::min(cache.page_shift, std::countr_zero(static_cast<unsigned>(tile_keys)))};

  // A box must start on the swizzle's eight rows.
  const int box_keys = 1 << copy.run_shift;
  const int tokens = cache.table ? 1 << cache.page_shift : problem.sequences.kv_room;
  const int outer = problem.sequences.kv_starts ? 1 : cache.pages;
  copy.has_map = has_tensor_copies && copy.piece_bytes == 16 && box_keys >= 8 &&
                 tokens >= box_keys && suits(tokens, heads.token_stride) &&
                 suits(problem.kv_heads, heads.head_stride) && suits(outer, heads.outer_stride);
  if (!copy.has_map) return copy;
  const int size = size_of(problem.kv_dtype);
  copy.map = make_tensor_map(heads.data, size,
                             {{cache.row_bytes / size, size, kSlabRowBytes / size},
                              {tokens, heads.token_stride, box_keys},
                              dimension(problem.kv_heads, heads.head_stride, 1),
                              dimension(outer, heads.outer_stride, 1)});
  return copy;
}

}  // namespace nybble::attn
