// Attention for one token each of a few sequences, on Hopper, in a single launch. It can append the
// token to the cache as well. Such a call is a chain of latencies, which this kernel keeps short.
//
//   unit    one KV head of one sequence
//   block   a run of the unit's tiles. Its last block takes the first run, and merges the others.
//   warp    up to 128 columns of a step of each tile, which it has copied itself
//
// Four more warps prepare the queries, and the new key and value. A block takes half an SM and each
// SM gets one, as in `linear`'s decode kernel, so that the two overlap.
#pragma once

#include "attention/params.h"
#include "attention/queries.cuh"
#include "attention/tile_feed.cuh"
#include "attention/warp_sums.cuh"
#include "device/constants.cuh"
#include "device/team.cuh"
#include "runtime/dispatch.h"

namespace nybble::attn {

inline constexpr int kTokenThreads = 64 * kDecodeWarps;

/// Q is the format of queries and new tokens.
template <class Q_, class Kv, int kD>
struct TokenShape : DecodeShape<Kv, kD> {
  using Q = Q_;
};

template <class Shape>
struct TokenBlock {
  static constexpr int kSlabBytes = Shape::kTileKeys * kSlabRowBytes;
  static constexpr int kValues = Shape::kKSlabs * kSlabBytes;  ///< In a slot, after the keys.
  static constexpr int kRowBytes = sizeof(typename Shape::Kv) * Shape::kD;

  // In shared memory, after the slots.
  static constexpr int kQueries = TokenPlan::kSlots * 2 * kValues;
  static constexpr int kNewRows = kQueries + Shape::kQBytes;  ///< The new key, then its value.
  static constexpr int kNewSlot = kNewRows + 2 * kRowBytes;
  static constexpr int kBarriers = kNewSlot + 16;
  static constexpr int kTotals = kBarriers + 8 * kDecodeWarps * TokenPlan::kSlots;
  static constexpr int kTrades = kTotals + 16 * kDecodeWarps * kWarpRows;
  static constexpr int kScales = kTrades + Shape::kTradeBytes;

  /// With e4m3 keys, what a row of the queries in fp16 is worth.
  __device__ float& scale_of(int row) const {
    return ptx::shared_at<float>(shared + kScales + 4 * row);
  }

  /// A barrier on which each thread of the second warpgroup arrives once the heads are ready.
  __device__ ptx::SharedAddress heads() const { return shared + kNewSlot + 8; }

  const TokenParams& params;
  const ptx::SharedAddress shared;
  const Problem& problem = params.problem;
  const TokenPlan& plan = params.plan;
  const int unit = blockIdx.x / plan.parts;
  const int part = plan.parts.value() - 1 - blockIdx.x % plan.parts;
  const int sequence = unit / plan.kv_heads;
  const int kv_head = unit % plan.kv_heads;
  const int rows = problem.group.value();
};

/// For the second warpgroup. The unit's last block also writes the new token to the cache.
template <class Shape>
__device__ __forceinline__ void prepare_heads(const TokenBlock<Shape>& block) {
  using Block = TokenBlock<Shape>;
  using Append = layers::Append<typename Shape::Q>;
  using Stored = layers::Vector<typename Shape::Kv, 4>;
  const int thread = threadIdx.x % 128;
  const ptx::SharedAddress queries = block.shared + Block::kQueries;
  for (int byte = 16 * thread; byte < Block::kNewSlot - Block::kQueries; byte += 16 * 128)
    ptx::shared_at<uint4>(queries + byte) = {};
  int& new_slot = ptx::shared_at<int>(block.shared + Block::kNewSlot);
  if (thread == 0) new_slot = -1;
  __syncwarp();
  ptx::named_barrier(2, 128);

  if (!block.params.appends) {
    ptx::wait_for_previous_kernel();
    if (thread >= 32) return;
    copy_queries<Shape::kQSlabs, kWarpRows>(block.problem, {16}, {block.sequence}, block.kv_head,
                                            {0, block.rows}, queries, 0);
    return ptx::cp_async_wait_all();
  }

  const auto& job = static_cast<const Append&>(block.params.append);
  const ThreadTeam team(Shape::kD / 8);
  const auto head_of = [&](int row) {
    return row < block.rows ? block.kv_head * block.rows + row
                            : job.sets[1 + (row > block.rows)].first + block.kv_head;
  };
  job.prefetch(team, head_of(thread / team.size()));
  ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (int row = thread / team.size(); row < block.rows + 2; row += 128 / team.size()) {
    const auto put = [&](void* target, int quad, const float (&four)[4]) {
      const int offset = row < block.rows ? Slabs{kWarpRows}.offset(row, 4 * quad)
                                          : Shape::kQBytes + (row - block.rows) * Block::kRowBytes +
                                                sizeof(Stored) * quad;
      char* own = &ptx::shared_at<char>(queries + offset);
      if (Shape::kNarrow && row < block.rows) return Append::Four::store(own, 0, four);
      Stored::store(own, 0, four);
      if (row >= block.rows && target != nullptr && block.part == 0)
        Stored::store(target, quad, four);
    };
    const int slot = job.transform(team, block.sequence, head_of(row), put);
    if (thread == 0) new_slot = slot;
  }
}

/// Follows that for e4m3 keys.
template <class Shape>
__device__ __forceinline__ void convert_heads(const TokenBlock<Shape>& block) {
  const ptx::SharedAddress queries = block.shared + block.kQueries;
  const int row = threadIdx.x % 128 / 8;
  __syncwarp();
  ptx::named_barrier(2, 128);
  const float scale = convert_query<Shape::kQSlabs, kWarpRows>(
      std::is_same_v<typename Shape::Q, Float16> ? DType::kFloat16 : DType::kBFloat16, queries, row,
      [&](int col, uint4 eight) { StepProduct<Shape>::put_query(queries, row, col, eight); });
  if (threadIdx.x % 8 == 0) block.scale_of(row) = scale;
}

template <class Shape>
class TokenWarp {
  using Block = TokenBlock<Shape>;
  using Product = StepProduct<Shape>;
  static constexpr int kSlots = TokenPlan::kSlots;
  static constexpr int kStepKeys = Shape::kStepKeys;
  static constexpr int kThreads = 32 * kDecodeWarps;
  static constexpr int kKeyWarps = kDecodeWarps / Shape::kColWarps;
  static constexpr int kKeyShift = std::countr_zero(unsigned{kKeyWarps});
  static constexpr int kSlabs = Shape::kKSlabs / Shape::kColWarps;  // Of a warp.
  static constexpr int kPrefetchedTiles = 2 * kSlots;
  static constexpr int kAtOnce = 5;  // Parts that are merged.

 public:
  __device__ TokenWarp(const Block& block, int warp) : block_(block), warp_(warp) {}

  __device__ __forceinline__ void run() {
    start();
    const WarpMask mask(problem_, sequence_, 0, block_.rows);
    const bool has_bad_page = __any_sync(~0U, is_wanted(lane()) && !problem_.k.has_page(page_));
    ptx::wait_for_previous_kernel();
    const float scale = problem_.scoring.scale();
    float scales[] = {scale, scale};
    if constexpr (Shape::kNarrow) {
      ptx::mbarrier_wait(block_.heads(), 0);
      for (int r = 0; r < 2; ++r)
        scales[r] *= block_.scale_of(min(lane() / 4 + 8 * r, block_.rows - 1));
    }
    Softmax<typename Shape::T> softmax(problem_.scoring, scales[0], scales[1],
                                       sequence_.is_bad || has_bad_page);
    typename Product::Sums sums = {};
    ptx::mbarrier_wait(block_.heads(), 0);
    if (block_.part >= parts_) return;

    const int new_row = row_of_slot(ptx::shared_at<int>(block_.shared + Block::kNewSlot));
#pragma unroll 1
    for (int tile = 0; tile < tiles_; ++tile) {
      const RingSlot slot = slot_of(tile);
      ptx::mbarrier_wait(slot.full(), (tile / kSlots + wrong_copies_) % 2);
      if (is_wanted(tile)) {
        mend(slot.data, key_of(tile), __shfl_sync(~0U, new_row, tile));
        float scores[kStepKeys / 2];
        product_.score(scores, block_.shared + Block::kQueries, slot.data);
        softmax.observe(scores, mask, key_of(tile));
        softmax.weigh(scores, [&](const float (&kept)[2]) { rescale(sums, kept); });
        product_.add_values(sums, scores, slot.data);
      }
      __syncwarp();
      if (lane() == tile + kSlots && lane() < tiles_) copy();
      __syncwarp();
    }

    const RowTotals totals[] = {softmax.totals(0), softmax.totals(1)};
    sync();
    warp_sums_.put(warp_, block_.rows, sums, totals);
    sync();
    finish();
  }

 private:
  __device__ static void sync() { ptx::rejoin(3, kThreads); }
  __device__ static int lane() { return threadIdx.x % 32; }

  // Starts the first copies. Unless the cache is settled, the previous kernel may be changing the
  // lengths and pages. They are then read again beside the copies, which are repeated if need be.
  __device__ __forceinline__ void start() {
    if (lane() < kSlots) ptx::mbarrier_init(slot_of(lane()).full(), 1);
    ptx::fence_async_proxy();
    __syncwarp();
    Lengths lengths = problem_.sequences.read(block_.sequence);
#pragma unroll 1
    for (bool is_sure = problem_.is_settled;; is_sure = true) {
      find_run(lengths);
      page_ = own_page();
      prefetch(is_sure ? kSlots : 0);
      Lengths now = lengths;
      int page = page_;
      if (!is_sure) {
        ptx::wait_for_previous_kernel();
        now = problem_.sequences.read(block_.sequence);
        page = own_page();
      }
      if (lane() < kSlots) copy();
      if (__all_sync(~0U, now == lengths && page == page_)) return;
      lengths = now;
      for (int tile = 0; tile < kSlots; ++tile) ptx::mbarrier_wait(slot_of(tile).full(), 0);
      wrong_copies_ = 1;
    }
  }

  __device__ __forceinline__ void find_run(const Lengths& lengths) {
    sequence_ = problem_.sequences.sequence_of(block_.sequence, lengths);
    keys_ = problem_.keys_of(sequence_, {0, block_.rows});
    const KeyRun all = KeyRun::of(sequence_, 0, keys_, std::countr_zero(1U * Shape::kTileKeys));
    // More tiles, if they fit the slots, cost less than a second round of merging.
    const int each =
        max((all.tiles - 1) / block_.plan.parts + 1, min(ceil_div(all.tiles, 1 + kAtOnce), kSlots));
    parts_ = ceil_div(all.tiles, each);
    tiles_ = max(min(each, all.tiles - block_.part * each), 0);
    first_key_ = all.first_key + block_.part * each * Shape::kTileKeys + first_row();
  }

  __device__ int first_row() const {
    return (Shape::kColWarps > 1 ? warp_ % kKeyWarps : warp_) * kStepKeys;
  }
  __device__ int first_slab() const {
    return Shape::kColWarps > 1 ? warp_ / kKeyWarps * kSlabs : 0;
  }

  // The first of the warp's step.
  __device__ int key_of(int tile) const { return first_key_ + tile * Shape::kTileKeys; }

  __device__ bool is_wanted(int tile) const {
    return tile < tiles_ &&
           max(key_of(tile), keys_.first) <= min(key_of(tile) + kStepKeys - 1, keys_.last());
  }

  __device__ RingSlot slot_of(int tile) const {
    return {block_.shared + Block::kBarriers + 8 * (warp_ * kSlots + tile % kSlots),
            block_.shared + tile % kSlots * 2 * Block::kValues + first_row() * kSlabRowBytes};
  }

  // Lane i looks after the step in tile i, which lies in one page.

  __device__ int own_page() const {
    return is_wanted(lane()) ? problem_.k.page_of(sequence_, key_of(lane())) : -1;
  }

  template <class Function>
  __device__ __forceinline__ void for_each_box(const Function& function) const {
    const int token = problem_.k.slot_of(sequence_, key_of(lane()));
    const int outer = problem_.k.heads.outer_stride == 0 ? 0 : page_;
#pragma unroll
    for (int box = 0; box < 2 * kSlabs; ++box) {
      const int slab = first_slab() + box % kSlabs;
      function(box / kSlabs * Block::kValues + slab * Block::kSlabBytes,
               &block_.params.maps[box / kSlabs], {slab * kSlabCols, token, block_.kv_head, outer});
    }
  }

  __device__ __forceinline__ void prefetch(int first_tile) const {
    if (lane() >= first_tile && lane() < kPrefetchedTiles && problem_.k.has_page(page_)) {
      for_each_box([&](int /*offset*/, const void* map, const int32_t (&corner)[4]) {
        ptx::prefetch_tensor(map, corner, ptx::l2_policy(false));
      });
    }
    __syncwarp();
  }

  __device__ __forceinline__ void copy() const {
    const RingSlot slot = slot_of(lane());
    const bool copies = is_wanted(lane());
    ptx::mbarrier_expect(slot.full(), copies ? 2 * kStepKeys * kSlabs * kSlabRowBytes : 0);
    if (!copies) return;
    for_each_box([&](int offset, const void* map, const int32_t (&corner)[4]) {
      ptx::cp_async_tensor(slot.data + offset, map, corner, slot.full(), policy_);
    });
  }

  // Where one of the cache's slots is, counted from the start of the lane's step.
  __device__ unsigned row_of_slot(int slot) const {
    const int64_t first = int64_t{page_} * block_.params.append.page_size.value() +
                          problem_.k.slot_of(sequence_, key_of(lane()));
    return slot >= 0 && slot >= first && slot < first + kStepKeys ? slot - first : kStepKeys;
  }

  // The cache may not have had the new token yet, and its unused slots may hold NaN.
  __device__ __forceinline__ void mend(ptx::SharedAddress step, int key, int new_row) const {
    constexpr int kVectors = Block::kRowBytes / Shape::kColWarps / 16;
    const int own = first_slab() * kSlabRowBytes / 16 + lane() % kVectors;
    const int begin = keys_.first - key;
    const int end = begin + keys_.count;
    if (begin <= 0 && end >= kStepKeys && new_row == kStepKeys) return;
    const auto vector = [&](int row, int offset) -> uint4& {
      return ptx::shared_at<uint4>(step + offset + Slabs{Shape::kTileKeys}.offset(row, 8 * own));
    };
    if (new_row >= max(begin, 0) && new_row < min(end, kStepKeys) && lane() < 2 * kVectors) {
      vector(new_row, lane() / kVectors * Block::kValues) = ptx::shared_at<uint4>(
          block_.shared + Block::kNewRows + lane() / kVectors * Block::kRowBytes + 16 * own);
    }
#pragma unroll
    for (int first = 0; first < kStepKeys; first += 32 / kVectors) {
      const int row = first + lane() / kVectors;
      if (row < begin || row >= end) vector(row, Block::kValues) = {};
    }
    ptx::fence_async_proxy();
    __syncwarp();
  }

  // Each thread takes four columns of a row at a time.
  __device__ __forceinline__ void finish() const {
    constexpr int kQuads = Shape::kD / 4;
    const int col = threadIdx.x % kQuads * 4;
#pragma unroll 1
    for (int row = threadIdx.x / kQuads; row < (col < problem_.dv ? block_.rows : 0);
         row += kThreads / kQuads) {
      const Partial own = warp_sums_.add_up(row, col, kKeyShift);
      const int place = row * kQuads + col / 4;
      if (block_.part > 0) {
        send(place, own);
      } else {
        const Partial all = merged(place, own);
        const Output& output = problem_.output;
        const Query query{block_.sequence, 0, block_.kv_head * block_.rows + row};
        // Code that runs once is slow to fetch, so the usual case has a short form.
        if (__builtin_expect(output.is_plain && output.dtype == problem_.q_dtype, true)) {
          output.finish_plain<typename Shape::Q>(query, col, all);
        } else {
          output.finish(query, col, all, LaneBlockMax{});
        }
      }
    }
  }

  // A Partial is three letters.
  __device__ static int letter(int block, int place, int index) {
    return (block * 3 + index) * TokenPlan::kPlaces + place;
  }

  __device__ __forceinline__ void send(int place, const Partial& own) const {
    const auto words = std::bit_cast<std::array<uint64_t, 3>>(own);
    for (int i = 0; i < 3; ++i) block_.params.signals.send(letter(blockIdx.x, place, i), words[i]);
  }

  __device__ __forceinline__ Partial merged(int place, Partial all) const {
    const Signals& signals = block_.params.signals;
#pragma unroll 1
    for (int first = 1; first < parts_; first += kAtOnce) {
      std::array<uint64_t, 3> words[kAtOnce];
      const auto for_each_letter = [&](const auto& function) {
#pragma unroll
        for (int i = 0; i < 3 * kAtOnce; ++i)
          function(letter(blockIdx.x - min(first + i / 3, parts_ - 1), place, i % 3),
                   words[i / 3][i % 3]);
      };
      for (bool has_all = false; !has_all;) {
        has_all = true;
        for_each_letter(
            [&](int index, uint64_t& word) { has_all &= signals.has_come(index, word); });
      }
      for_each_letter([&](int index, uint64_t /*word*/) { signals.erase(index); });
      Partial parts[1 + kAtOnce] = {all};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < parts_) parts[1 + i] = std::bit_cast<Partial>(words[i]);
      }
      all = Partial::sum(parts);
    }
    return all;
  }

  const Block& block_;
  const Problem& problem_ = block_.problem;
  const int warp_;
  const uint64_t policy_ = ptx::l2_policy(true);
  const Product product_{Block::kValues, block_.rows, warp_, kKeyShift,
                         block_.shared + Block::kTrades};
  const WarpSums<Shape> warp_sums_{block_.shared, block_.shared + Block::kTotals};
  Sequence sequence_;
  Range keys_;            // That the unit sees.
  int parts_ = 0;         // That have any of them.
  int tiles_ = 0;         // Of this block.
  int first_key_ = 0;     // Of this warp.
  int page_ = 0;          // Of this lane.
  int wrong_copies_ = 0;  // Into each slot.
};

template <class Shape>
__global__ void __maxnreg__(120) token_kernel(const __grid_constant__ TokenParams params) {
  extern __shared__ __align__(1024) char token_memory[];
  ptx::start_next_kernel();
  if (threadIdx.x < 2) ptx::prefetch_tensor_map(&params.maps[threadIdx.x]);
  const TokenBlock<Shape> block{params, ptx::shared_address(token_memory)};
  __syncwarp();
  if (block.unit >= params.plan.units) return ptx::stay_idle();
  if (threadIdx.x == 0) ptx::mbarrier_init(block.heads(), 128);
  __syncthreads();
  const int warp = ptx::warp_uniform(threadIdx.x / 32);
  if (warp < kDecodeWarps) {
    ptx::grow_registers<176>();
    TokenWarp<Shape>(block, warp).run();
  } else {
    ptx::shrink_registers<64>();
    warm_constants(params);
    prepare_heads(block);
    if constexpr (Shape::kNarrow) convert_heads(block);
    ptx::mbarrier_arrive(block.heads());
  }
}

template <class Q>
void launch_instance(const TokenParams& params, Stream stream) {
  const Problem& problem = params.problem;
  const LaunchShape shape{dim3(params.plan.blocks), kTokenThreads, params.plan.shared_bytes};
  dispatch<64, 128, kMaxHeadSize>(
      DecodeSizes::of(problem.d, size_of(problem.kv_dtype)).d, [&](auto d) {
        const auto launch = [&]<class Kv>(Kv) {
          launch_kernel<token_kernel<TokenShape<Q, Kv, decltype(d)::value>>>(
              shape, params, problem.device, stream);
        };
        if constexpr (decltype(d)::value != kMaxHeadSize) {
          if (problem.kv_dtype != problem.q_dtype) return launch(E4M3{});
        }
        launch(Q{});
      });
}

}  // namespace nybble::attn
