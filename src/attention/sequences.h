// Where a batch's queries and keys are, and which keys each query sees, for every back end.
//
// Lengths and pages are read from memory that may hold anything, so each is checked as it is read.
#pragma once

#include <climits>
#include <cstdint>

#include "runtime/host_device.h"

namespace nybble::attn {

/// An int32 array of up to three dimensions, the last one contiguous.
struct Integers {
  const int32_t* data = nullptr;
  int64_t outer_stride = 0;
  int64_t middle_stride = 0;

  NYBBLE_HD explicit operator bool() const { return data != nullptr; }
  NYBBLE_HD const int32_t* at(int outer, int middle = 0) const {
    return data + outer * outer_stride + middle * middle_stride;
  }

  /// On a GPU it bypasses L1, where a value from before the previous kernel's end could linger.
  NYBBLE_HD static int read(const int32_t* address) {
#ifdef __CUDA_ARCH__
    int value;
    asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(address));
    return value;
#else
    return *address;
#endif
  }

  NYBBLE_HD int operator[](int index) const { return read(at(index)); }
};

/// `[outer, token, head, ...]`, with strides in bytes. `outer` counts sequences or pages, and its
/// stride is 0 where tokens are packed.
struct Heads {
  char* data = nullptr;
  int64_t outer_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  NYBBLE_HD char* at(int outer, int token, int head) const {
    return data + outer * outer_stride + token * token_stride + head * head_stride;
  }

  bool operator==(const Heads&) const = default;
};

struct Sequence {
  int index = 0;
  Range queries;
  Range keys;          ///< `first` is 0 unless tokens are packed.
  int tree_start = 0;  ///< The first key that a tree mask decides.

  /// Whether a length was out of range. It then has no keys. A bool would bring padding, and nvcc
  /// copies a struct with padding byte by byte.
  int is_bad = 0;

  NYBBLE_HD int position(int query) const { return keys.count - queries.count + query; }
};

/// The keys that one query sees.
struct VisibleKeys {
  int begin = 0;
  int end = 0;
  int tree_start = INT_MAX;
  const int32_t* tree = nullptr;

  NYBBLE_HD bool has(int key) const {
    if (key < begin || key >= end) return false;
    const int bit = key - tree_start;
    return bit < 0 || (tree[bit / 32] >> (bit % 32) & 1) != 0;
  }

  /// It has all from `begin` up to here.
  NYBBLE_HD int certain_end() const { return smaller(end, tree_start); }
};

/// What memory says about a sequence.
struct Lengths {
  int q_begin;
  int q_end;
  int kv_begin;
  int kv_end;
  int kv_len;
  int tree_offset;

  bool operator==(const Lengths&) const = default;
};

struct Sequences {
  int count = 0;
  int q_room = 0;   ///< A sequence's queries, or with `q_starts` those of all.
  int kv_room = 0;  ///< The same for keys.
  Integers q_starts;
  Integers kv_starts;
  Integers kv_lens;

  bool causal = false;
  int window = INT_MAX;
  int chunk_mask = 0;  ///< Takes a position to its chunk's start.
  Integers tree;
  Integers tree_offsets;
  int tree_rows = INT_MAX;
  int tree_words = 0;

  NYBBLE_HD Sequence operator[](int index) const { return sequence_of(index, read(index)); }

  NYBBLE_HD bool has_lengths() const { return q_starts || kv_starts || kv_lens || tree_offsets; }

  NYBBLE_HD Lengths read(int index) const {
    return {q_starts ? q_starts[index] : 0,   q_starts ? q_starts[index + 1] : q_room,
            kv_starts ? kv_starts[index] : 0, kv_starts ? kv_starts[index + 1] : kv_room,
            kv_lens ? kv_lens[index] : 0,     tree_offsets ? tree_offsets[index] : 0};
  }

  NYBBLE_HD Sequence sequence_of(int index, const Lengths& lengths) const {
    const auto [q_begin, q_end, kv_begin, kv_end, kv_len, offset] = lengths;
    Sequence sequence;
    sequence.index = index;
    const auto within = [&](int value, int low, int high) {
      sequence.is_bad |= value < low || value > high;
      return smaller(larger(value, low), high);
    };
    const auto range = [&](int begin, int end, int room) {
      const int first = within(begin, 0, room);
      return Range{first, within(end, first, room) - first};
    };
    sequence.queries = range(q_begin, q_end, q_room);
    sequence.keys = range(kv_begin, kv_end, kv_room);
    if (kv_lens) sequence.keys.count = within(kv_len, 0, sequence.keys.count);
    sequence.tree_start = tree_offsets ? within(offset, 0, kv_room) : sequence.position(0);
    if (sequence.queries.count > tree_rows) sequence.is_bad = 1;
    if (sequence.is_bad) sequence.keys.count = 0;
    return sequence;
  }

  NYBBLE_HD VisibleKeys visible(const Sequence& sequence, int query) const {
    const int position = sequence.position(query);
    VisibleKeys keys{position < 0 ? 0 : larger(position + 1 - window, position & chunk_mask),
                     causal ? larger(position + 1, 0) : sequence.keys.count};
    if (tree && sequence.keys.count > 0) {
      keys.tree_start = sequence.tree_start;
      keys.tree = tree.at(sequence.index, query);
      keys.end = larger(smaller(keys.end, keys.tree_start + 32 * tree_words), 0);
    }
    return keys;
  }

  /// Keys that cover all those which some adjacent queries see.
  NYBBLE_HD Range visible_to_any(const Sequence& sequence, int first_query, int last_query) const {
    const int begin = visible(sequence, first_query).begin;
    return {begin, larger(visible(sequence, last_query).end - begin, 0)};
  }
};

/// Keys or values. A cache without pages has one, as long as any, for each sequence.
struct Cache {
  Heads heads;
  Integers table;
  int page_shift = 31;
  int pages = 0;
  int row_bytes = 0;  ///< Of one head.

  NYBBLE_HD int page_of(const Sequence& sequence, int key) const {
    return table ? Integers::read(table.at(sequence.index) + (key >> page_shift)) : sequence.index;
  }

  NYBBLE_HD bool has_page(int page) const { return page >= 0 && page < pages; }

  NYBBLE_HD int slot_of(const Sequence& sequence, int key) const {
    return sequence.keys.first + static_cast<int>(key & ((1U << page_shift) - 1));
  }

  NYBBLE_HD const char* row(const Sequence& sequence, int page, int key, int head) const {
    return heads.at(page, slot_of(sequence, key), head);
  }
};

}  // namespace nybble::attn
