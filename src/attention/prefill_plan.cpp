#include "attention/prefill_plan.h"

#include <algorithm>

#include "attention/shares.h"

namespace nybble::attn {
namespace {

// What stays in an H100's L2 while every SM reads it.
constexpr int64_t kSectionBytes = 18 << 20;

int64_t least_units(const Problem& problem) {
  return ceil_div<int64_t>(problem.tokens * problem.group.value(), PrefillPlan::kRows) *
         problem.kv_heads;
}

}  // namespace

// It splits no keys, so a few units with many keys are better left to the decode kernel.
bool PrefillPlan::suits(const Problem& problem, const GpuInfo& gpu) {
  return gpu.backend == Backend::kHopper && problem.d <= kMaxHeadSize &&
         problem.max_q_len * problem.group.value() > kMaxUnitRows &&
         (3 * least_units(problem) >= gpu.sms || problem.sequences.kv_room <= 1024);
}

PrefillPlan PrefillPlan::of(const Problem& problem, const GpuInfo& gpu, int fewest_rows) {
  PrefillPlan plan;
  const int64_t most_units =
      least_units(problem) + int64_t{problem.sequences.count - 1} * problem.kv_heads;
  plan.blocks = static_cast<int>(std::min<int64_t>(gpu.sms, most_units));
  plan.fewest_rows = fewest_rows;

  const Sequences& sequences = problem.sequences;
  const int64_t keys =
      sequences.kv_starts ? sequences.kv_room / sequences.count : sequences.kv_room;
  const int64_t head_bytes =
      std::max<int64_t>(keys, 1) * (problem.k.row_bytes + problem.v.row_bytes);
  auto heads =
      static_cast<int>(std::clamp<int64_t>(kSectionBytes / head_bytes, 1, problem.kv_heads));
  while (problem.kv_heads % heads != 0) --heads;
  plan.section_heads = Divisor(heads);
  plan.sections = problem.kv_heads / heads;

  const auto sizes = PrefillSizes::of(problem);
  // e4m3 queries meet the keys as they are. The room that saves gives values time to be widened.
  const bool is_fp8 = size_of(problem.q_dtype) == 1;
  const int key_bytes = round_up(sizes.d * size_of(problem.q_dtype), kSlabRowBytes);
  const int slots = sizes.d <= 128 || is_fp8 ? 3 : 2;
  const int q_slots = key_bytes == kSlabRowBytes ? 2 : 1;
  plan.keys = {.slots = slots, .slot_bytes = sizes.tile_keys() * key_bytes};
  plan.values = plan.keys.next(slots + (is_fp8 ? 1 : 0), sizes.tile_keys() * sizes.dv * 2);
  plan.queries[0] = plan.values.next(q_slots, kRows / kGroups * key_bytes);
  plan.queries[1] = plan.queries[0].next(q_slots, plan.queries[0].slot_bytes);
  plan.units = plan.queries[1].next(4, kUnitBytes);
  plan.landings[0] = plan.keys;
  plan.landings[1] = plan.values;
  plan.landings[0].barriers = plan.units.next(0, 0).barriers;
  plan.landings[1].barriers = plan.landings[0].next(0, 0).barriers;
  return plan;
}

}  // namespace nybble::attn
