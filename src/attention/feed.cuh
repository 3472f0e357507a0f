// The producers of the decode and MLA kernels. One warp copies keys. The other copies values and
// queries, and tells the consumers and the merging kernel about each piece.
//
// Finding a block's first piece takes longer than a short piece itself. So the producers find it
// while the previous kernel still runs, from lengths that it may be changing, and the consumers
// prepare for it. Afterwards the producers read the lengths again, and start anew if they differ.
#pragma once

#include "attention/params.h"
#include "attention/shares.cuh"
#include "attention/tile_converter.cuh"
#include "device/ring.cuh"

namespace nybble::attn {

/// Goes with a slot of the pieces' ring.
struct Notice {
  enum Kind {
    kPiece,      ///< The slot holds its queries, and its tiles follow.
    kGuess,      ///< The next notice may confirm this piece.
    kConfirmed,  ///< As kPiece, for the last guess.
    kWrong,
    kEnd,
  };

  Kind kind;
  Piece piece;

  __device__ static Notice& of(ptx::SharedAddress shared, const FeedPlan& plan, RingSlot slot) {
    const int barriers = slot.barriers - shared - plan.pieces.barriers;
    return ptx::shared_at<Notice>(shared + kFirstNotice +
                                  barriers * (kNoticeBytes / RingLayout::kBarrierBytes));
  }
};
static_assert(sizeof(Notice) <= kNoticeBytes);

/// So many warps fill a tile's slot, read it, and read a piece's. A block-wide barrier must follow.
__device__ inline void init_rings(ptx::SharedAddress shared, const FeedPlan& plan, int fillers,
                                  int tile_warps, int piece_warps, int warp) {
  if (warp == 0) init_ring(shared, plan.tiles, 32 * fillers, tile_warps, 0, 1);
  if (warp == 1) init_ring(shared, plan.pieces, 32 + 1, piece_warps, 0, 1);
}

/// A consumer's loop. `prepare(piece)` touches no global memory. `run(prepared, piece, slot)` gets
/// its result, and releases the slot. `piece` goes with that.
template <class Prepare, class Run>
__device__ __forceinline__ void consume_pieces(ptx::SharedAddress shared, const FeedPlan& plan,
                                               const Prepare& prepare, const Run& run) {
  RingCursor pieces(shared, plan.pieces);
  const auto kind_of = [&](RingSlot slot) {
    return ptx::warp_uniform<int>(Notice::of(shared, plan, slot).kind);
  };
#pragma unroll 1
  while (true) {
    RingSlot slot = pieces.take_full();
    int kind = kind_of(slot);
    if (kind == Notice::kEnd) return;
    const auto prepared = prepare(Notice::of(shared, plan, slot).piece);
    if (kind == Notice::kGuess) {
      slot.release();
      slot = pieces.take_full();
      kind = kind_of(slot);
    }
    if (kind == Notice::kWrong) {
      slot.release();
    } else {
      run(prepared, Notice::of(shared, plan, slot).piece, slot);
    }
    __syncwarp();
  }
}

/// Values take as many slabs as keys.
template <class Shape, class Plan>
class Feed {
  using Tiles =
      TileFeed<typename Shape::Kv, Shape::kTileKeys,
               Shape::kD * sizeof(typename Shape::Kv) / Shape::kTileSlots, Shape::kForWgmma,
               Shape::kForWgmma ? Edges::kMended : Edges::kByLanes, Shape::kTileSlots>;

 public:
  __device__ Feed(const Params<Plan>& params, ptx::SharedAddress shared, bool has_keys)
      : params_(params),
        shared_(shared),
        leads_(!has_keys),
        has_tiles_(has_keys || !problem_.v_is_k),
        offsets_{0, static_cast<ptx::SharedAddress>(ptx::pinned(has_keys ? 0 : plan_.v_offset))},
        feed_(shared, has_keys ? problem_.k : problem_.v, has_keys ? params.k_copy : params.v_copy,
              plan_.reads_once) {
    if constexpr (Shape::kTileSlots > 1) {
      if (params.plan.peers.slots > 0) feed_.share_with_peer(shared, params.plan.peers);
      if constexpr (Shape::kLands) {
        offsets_.barriers = params.plan.landings.barriers - plan_.tiles.barriers;
        offsets_.data = kLandingOffset<Shape::kTileKeys, Shape::kD / Shape::kTileSlots>;
      }
    }
  }

  __device__ __forceinline__ void run() {
    if (has_tiles_) feed_.start();
    do {
      is_wrong_ = false;
      finder_.for_each_piece(
          [&](const Piece& piece, const Part& part) { return send(piece, part); });
      if (is_early_) {
        wait();
        is_early_ = false;
        is_wrong_ = !finder_.still_holds(finder_.read_again());
      }
    } while (is_wrong_);

    if (leads_) {
      announce(pieces_.take_released(), Notice::kEnd);
      if (plan_.shares.splits && lane() < 2 && (used_places_ >> lane() & 1) == 0)
        params_.store.parts()[2 * blockIdx.x + lane()].count = 0;
    }
    ptx::cp_async_wait_all();
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }

  // By now the last merging kernel has left the SMs, so the next one spreads evenly over them.
  __device__ static void wait() {
    ptx::start_next_kernel();
    ptx::wait_for_previous_kernel();
  }

  __device__ RingSlot open_notice(const Piece& piece) {
    const RingSlot slot = pieces_.take_released();
    if (lane() == 0) Notice::of(shared_, plan_, slot).piece = piece;
    return slot;
  }

  __device__ void announce(RingSlot slot, Notice::Kind kind) const {
    if (lane() == 0) {
      Notice::of(shared_, plan_, slot).kind = kind;
      ptx::mbarrier_arrive(slot.full());
    }
    __syncwarp();
    arrive_after_copies<Shape::kForWgmma>(slot.full());
  }

  // Returns whether to go on.
  __device__ __forceinline__ bool send(const Piece& piece, const Part& part) {
    const KeyRun& run = piece.run;
    feed_.open(run);
    if (is_early_ && leads_) announce(open_notice(piece), Notice::kGuess);
    if (is_early_ && has_tiles_) {
#pragma unroll 1
      for (int tile = 0; tile < min(run.tiles, plan_.prefetched_tiles); ++tile) {
        const int key = run.first_key + tile * Shape::kTileKeys;
        feed_.prefetch(run, key, feed_.look_up(run, key));
      }
    }

    // From the wait to the first copies, all reads overlap.
    const RingSlot notice = leads_ ? open_notice(piece) : RingSlot{};
    Lengths lengths;
    if (is_early_) {
      wait();
      lengths = finder_.read_again();
    }
    const int page = feed_.look_up(run, run.first_key);
    if (leads_) {
      copy_queries<Shape::kQSlabs, Shape::kQSlabRows>(problem_, params_.q_copy, run.sequence,
                                                      run.kv_head, piece.rows, notice.data,
                                                      notice.full());
    }
    is_wrong_ = is_early_ && !finder_.still_holds(lengths);
    if (leads_)
      announce(notice, is_wrong_   ? Notice::kWrong
                       : is_early_ ? Notice::kConfirmed
                                   : Notice::kPiece);
    is_early_ = false;
    if (is_wrong_) return false;

    if (has_tiles_) feed_.copy_run(run, run.tiles, page, tiles_, offsets_);
    if (leads_ && part.count > 0) {
      if (lane() == 0) params_.store.parts()[piece.place] = part;
      used_places_ |= 1 << piece.place % 2;
    }
    __syncwarp();
    return true;
  }

  const Params<Plan>& params_;
  const Problem& problem_ = params_.problem;
  const FeedPlan& plan_ = params_.plan;
  ptx::SharedAddress shared_;
  bool leads_;
  bool has_tiles_;
  RingSlot offsets_;
  Tiles feed_;
  ShareFinder finder_{problem_, plan_.shares};
  RingCursor tiles_ = RingCursor::all_free(shared_, plan_.tiles);
  RingCursor pieces_ = RingCursor::all_free(shared_, plan_.pieces);
  bool is_early_ = params_.overlaps;
  bool is_wrong_ = false;
  int used_places_ = 0;
};

}  // namespace nybble::attn
