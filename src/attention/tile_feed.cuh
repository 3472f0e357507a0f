// Copies tiles of keys or values to shared memory. Used by a whole warp.
//
// Tiles go by tensor copies where there are any, and otherwise the lanes copy them. Values that are
// not wanted become zeros: unused slots may hold NaN, which no weight would cancel.
#pragma once

#include <cuda/std/optional>

#include "attention/row_copy.cuh"
#include "attention/tile_copy.h"
#include "device/ring.cuh"
#include "ptx/pair.cuh"

namespace nybble::attn {

/// Stands in for the rows of a page that does not exist. These bytes are NaN in every format.
struct alignas(16) NanRow {
  uint8_t bytes[2 * kMlaKeySize];

  constexpr NanRow() {
    for (uint8_t& byte : bytes) byte = 0xff;
  }
};
static __device__ const NanRow kNanRow;

/// Some keys of one KV head, cut into tiles at multiples of their size.
struct KeyRun {
  Sequence sequence;
  int kv_head = 0;
  Range keys;  ///< Those that are wanted.
  int first_key = 0;
  int tiles = 0;  ///< At least one, even without keys.

  __device__ static int tiles_of(Range keys, int tile_shift) {
    return keys.count == 0 ? 1 : (keys.last() >> tile_shift) - (keys.first >> tile_shift) + 1;
  }

  __device__ static KeyRun of(const Sequence& sequence, int kv_head, Range keys, int tile_shift) {
    return {sequence, kv_head, keys, keys.first >> tile_shift << tile_shift,
            tiles_of(keys, tile_shift)};
  }

  /// Keeps the part from `from / whole` to `to / whole`.
  __device__ __forceinline__ void cut(int64_t from, int64_t to, int whole, int tile_shift) {
    if (tiles != whole) {
      from = from * tiles / whole;
      to = to * tiles / whole;
    }
    first_key += static_cast<int>(from) << tile_shift;
    tiles = max(static_cast<int>(to - from), 1);
    if (from == to) keys.count = 0;
  }
};

/// How a tile is copied if only some of its keys are wanted.
enum class Edges {
  kByLanes,  ///< Which is slow to start, but never waits.
  kAsIs,     ///< For keys, whose scores a mask replaces.
  kMended,   ///< The warp waits for a tensor copy, and clears the other rows. One warp a block may.
};

/// A tile fills kSlots of a ring, each with kRowBytes of every row. Each of the warp's lanes
/// arrives once on a slot's barrier.
template <class Kv, int kKeys, int kRowBytes, bool kForWgmma, Edges kEdges, int kSlots = 1>
class TileFeed {
  static constexpr int kSlabs = ceil_div(kRowBytes, kSlabRowBytes);
  static constexpr int kSlabBytes = kKeys * kSlabRowBytes;

 public:
  __device__ TileFeed(ptx::SharedAddress shared, const Cache& cache, const TileCopy& copy,
                      bool reads_once)
      : cache_(cache),
        copy_(copy),
        map_(copy.has_map ? &copy.map : nullptr),
        row_(ptx::pinned(lane() << copy.run_shift)),
        pages_(ptx::pinned(cache.pages)),
        page_shift_(ptx::pinned(cache.page_shift)),
        outer_mask_(ptx::pinned(cache.heads.outer_stride == 0 ? 0 : -1)),
        policy_(ptx::l2_policy(reads_once)),
        landed_(shared + kBarrierAreaBytes - sizeof(uint64_t)) {
#if __CUDA_ARCH__ == 900
    if (map_ != nullptr) ptx::prefetch_tensor_map(map_);
#endif
  }

  /// Must come before the first copy.
  __device__ void start() const {
    if constexpr (kEdges == Edges::kMended) {
      if (lane() == 0) ptx::mbarrier_init(landed_, 32);
      ptx::fence_async_proxy();
      __syncwarp();
    }
  }

  /// Makes the two blocks of a cluster, which must take the same tiles, share their tensor copies.
  __device__ void share_with_peer(ptx::SharedAddress shared, const RingLayout& peers) {
    peers_.emplace(shared, peers);
  }

  /// Must come before the calls for a run's tiles.
  __device__ void open(const KeyRun& run) {
    table_ = cache_.table && run.keys.count > 0 ? cache_.table.at(run.sequence.index) : nullptr;
  }

  /// Lane i gets the page of the tile's i-th run of keys.
  __device__ int look_up(const KeyRun& run, int first_key) const {
    return page_of(run, first_key + min(row_, kKeys - 1));
  }

  /// Copies a run's tiles to a ring's slots, or to where `offsets` moves them. `page` is for the
  /// first.
  __device__ __forceinline__ void copy_run(const KeyRun& run, int tiles, int page, RingCursor& ring,
                                           RingSlot offsets) {
#pragma unroll 1
    for (int key = run.first_key; tiles > 0; --tiles, key += kKeys) {
      const int next_page = look_up(run, key + kKeys);

#pragma unroll 1
      for (int byte = 0; byte < kSlots * kRowBytes; byte += kRowBytes) {
        const RingSlot slot = ring.take_released();
        copy(run, key, byte, page, slot.data + offsets.data, slot.full() + offsets.barriers);
      }
      if constexpr (kSlots > 1) {
        if (peers_ && blockIdx.x % 2 == 1 && tiles > 1) prefetch(run, key + kKeys, next_page);
      }
      page = next_page;
    }
  }

  /// Brings a tile into L2, if tensor copies can.
  __device__ __forceinline__ void prefetch(const KeyRun& run, int first_key, int page) const {
#if __CUDA_ARCH__ == 900
    if (!__all_sync(~0U, suits_box(page) && first_key <= run.keys.last())) return;
    for_each_box<ceil_div(kSlots * kRowBytes, kSlabRowBytes)>(
        run, first_key, 0, page, [&](int /*slab*/, const int32_t (&corner)[4]) {
          ptx::prefetch_tensor(map_, corner, policy_);
        });
#endif
  }

  /// Copies one slot's part of a tile, from `first_byte` on in each row.
  __device__ __forceinline__ void copy(const KeyRun& run, int first_key, int first_byte, int page,
                                       ptx::SharedAddress tile, ptx::SharedAddress barrier) {
#if __CUDA_ARCH__ == 900
    const bool is_whole = first_key >= run.keys.first && first_key + kKeys - 1 <= run.keys.last();
    if (__all_sync(
            ~0U, suits_box(page) && (kEdges == Edges::kByLanes ? is_whole : run.keys.count > 0))) {
      const bool is_edge = kEdges == Edges::kMended && __any_sync(~0U, !is_whole);
      const ptx::SharedAddress signal = is_edge ? landed_ : barrier;
      ptx::mbarrier_expect(signal, lane() == 0 ? kSlabs * kSlabBytes : 0);
      if constexpr (kSlots > 1) {
        if (peers_ && !is_edge)
          return copy_for_both(run, first_key, first_byte, page, tile, barrier);
      }
      for_each_box<kSlabs>(run, first_key, first_byte, page,
                           [&](int slab, const int32_t (&corner)[4]) {
                             ptx::cp_async_tensor(tile + slab * kSlabBytes + row_ * kSlabRowBytes,
                                                  map_, corner, signal, policy_);
                           });
      if (is_edge) {
        mend(tile, {run.keys.first - first_key, run.keys.count});
        ptx::mbarrier_arrive(barrier);
      }
      return;
    }
#endif
    const RowCopy<kSlabs, kKeys> copy_rows{cache_.row_bytes - first_byte, copy_.piece_bytes};
    int pages[ceil_div(kKeys, 32)];  // All are read at once, and then move to the front in turn.
#pragma unroll
    for (int row = 0; row < kKeys; row += 32) {
      pages[row / 32] = kKeys >> copy_.run_shift <= 32
                            ? __shfl_sync(~0U, page, (row + lane()) >> copy_.run_shift)
                            : page_of(run, first_key + row + lane());
    }
#pragma unroll 1
    for (int row = 0; row < kKeys; row += 32) {
      const int key = first_key + row + lane();
      const int own = pages[0];
#pragma unroll
      for (int i = 1; i < ceil_div(kKeys, 32); ++i) pages[i - 1] = pages[i];
      const bool wanted = key >= run.keys.first && key <= run.keys.last();
      copy_rows(wanted && cache_.has_page(own)
                    ? cache_.row(run.sequence, own, key, run.kv_head) + first_byte
                    : reinterpret_cast<const char*>(&kNanRow),
                wanted, smaller(kKeys, 32), tile + row * kSlabRowBytes);
    }
    arrive_after_copies<kForWgmma>(barrier);
  }

 private:
  // `wanted` counts from the tile's first row. Eight lanes clear a row's part of each slab.
  __device__ __forceinline__ void mend(ptx::SharedAddress tile, Range wanted) {
    ptx::mbarrier_wait(landed_, landed_phase_);
    landed_phase_ ^= 1;
#pragma unroll 2
    for (int row = (wanted.first > 0 ? 0 : wanted.last() & ~3) + lane() / 8; row < kKeys;
         row += 4) {
      if (row >= wanted.first && row <= wanted.last()) continue;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        ptx::shared_at<uint4>(tile + slab * kSlabBytes + row * kSlabRowBytes +
                              lane() % 8 * 16) = {};
    }
    ptx::fence_async_proxy();
    __syncwarp();
  }

  // The second block says that its slot is free and expects the bytes. The first copies for both.
  // That leaves the second free to bring the next tile into L2.
  __device__ __forceinline__ void copy_for_both(const KeyRun& run, int first_key, int first_byte,
                                                int page, ptx::SharedAddress tile,
                                                ptx::SharedAddress barrier) {
    __syncwarp();
    if (blockIdx.x % 2 == 1) {
      const RingSlot ready = peers_->take();
      if (lane() == 0) ptx::arrive_at_block(0, ready.full());
      return __syncwarp();
    }
    peers_->take_full();
    for_each_box<kSlabs>(
        run, first_key, first_byte, page, [&](int slab, const int32_t (&corner)[4]) {
          ptx::cp_async_tensor_to_pair(tile + slab * kSlabBytes + row_ * kSlabRowBytes, map_,
                                       corner, barrier, policy_);
        });
  }

  __device__ static int lane() { return threadIdx.x % 32; }

  __device__ int page_of(const KeyRun& run, int key) const {
    if (table_ == nullptr) return run.sequence.index;
    return Integers::read(table_ + (min(max(key, run.keys.first), run.keys.last()) >> page_shift_));
  }

  __device__ bool suits_box(int page) const {
    return map_ != nullptr && page >= 0 && page < pages_;
  }

  template <int kCount, class Function>
  __device__ __forceinline__ void for_each_box(const KeyRun& run, int first_key, int first_byte,
                                               int page, const Function& function) const {
    const int token = run.sequence.keys.first + ((first_key + row_) & ((1U << page_shift_) - 1));
    if (row_ < kKeys) {
#pragma unroll
      for (int slab = 0; slab < kCount; ++slab)
        function(slab, {(first_byte + slab * kSlabRowBytes) / static_cast<int>(sizeof(Kv)), token,
                        run.kv_head, page & outer_mask_});
    }
    __syncwarp();
  }

  const Cache& cache_;
  const TileCopy& copy_;
  const CUtensorMap* map_;
  int row_;  // The first of the lane's run.
  int pages_;
  int page_shift_;
  int outer_mask_;
  uint64_t policy_;
  ptx::SharedAddress landed_;  // The barrier for tiles that are to be mended.
  uint32_t landed_phase_ = 0;
  const int32_t* table_ = nullptr;
  cuda::std::optional<RingCursor> peers_;
};

}  // namespace nybble::attn
