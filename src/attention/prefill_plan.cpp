#include "attention/prefill_plan.h"

#include <algorithm>

#include "attention/shares.h"

namespace nybble::attn {
namespace {

// What stays in an H100's L2 while every SM reads it.
constexpr int64_t kSectionBytes = 18 << 20;

int64_t least_units(const Problem& problem, PrefillSizes sizes) {
  return ceil_div<int64_t>(problem.tokens * problem.group.value(), sizes.rows()) * problem.kv_heads;
}

// As if all sequences were as long as the longest.
int64_t even_units(const Problem& problem, PrefillSizes sizes) {
  const int64_t tokens = std::clamp<int64_t>(problem.tokens, 1, problem.max_q_len);
  return ceil_div<int64_t>(tokens * problem.group.value(), sizes.rows()) *
         ceil_div(problem.tokens, tokens) * problem.kv_heads;
}

// The last round of units leaves half the blocks idle.
double rows_of_a_block(const Problem& problem, const GpuInfo& gpu, PrefillSizes sizes) {
  return (static_cast<double>(even_units(problem, sizes)) / gpu.sms + 0.5) * sizes.rows();
}

// A third warpgroup hides more of the others' softmax, and shares their keys.
PrefillSizes sizes_for(const Problem& problem, const GpuInfo& gpu) {
  if (problem.d > 128) {
    const bool fits = problem.d <= 192 && problem.dv <= 128 && size_of(problem.kv_dtype) == 2;
    return fits ? PrefillSizes{192, 128} : PrefillSizes{256, 256};
  }
  const int d = problem.d <= 64 ? 64 : 128;
  const PrefillSizes two{d, d, 2};
  if (problem.is_invariant) return two;
  const PrefillSizes three{d, d, 3};
  const double time_a_row = d == 64 ? 0.88 : 0.95;
  return time_a_row * rows_of_a_block(problem, gpu, three) < rows_of_a_block(problem, gpu, two)
             ? three
             : two;
}

// With few units, the longest one is all that counts. The constants are measured on an H100.
void split_if_quicker(PrefillPlan& plan, const Problem& problem, const GpuInfo& gpu) {
  PrefillSizes sizes = plan.sizes;
  const double merge_us = sizes.dv > 128 ? 10 : 5;
  const double keys = std::min<double>(problem.sequences.kv_room, problem.sequences.window);
  const double row_us = 3.8e-7 * keys * (sizes.d + sizes.dv);
  double best = row_us * sizes.rows();
  for (sizes.groups = 2; sizes.groups <= (sizes.d <= 128 ? 3 : 2); ++sizes.groups) {
    const int64_t units =
        problem.sequences.q_starts ? least_units(problem, sizes) : even_units(problem, sizes);
    const int64_t parts = gpu.sms / std::max<int64_t>(units, 1);
    if (parts < 2) continue;
    const double us = row_us * sizes.rows() / static_cast<double>(parts) + merge_us;
    if (us >= best) continue;
    best = us;
    plan.sizes = sizes;
    plan.splits = true;
  }
}

void lay_out(PrefillPlan& plan, const Problem& problem, const GpuInfo& gpu) {
  const PrefillSizes& sizes = plan.sizes;
  const int q_size = size_of(problem.q_dtype);
  const int row_bytes = round_up(sizes.d * q_size, kSlabRowBytes);
  const int stash_bytes = q_size == 1 && sizes.has_fp8_weights() ? 64 * sizes.dv * 4 : 0;
  const int q_slots = sizes.groups * (row_bytes == kSlabRowBytes && stash_bytes == 0 ? 2 : 1);
  for (int slots = 6;; --slots) {
    plan.keys = {.slots = slots, .slot_bytes = sizes.tile_keys() * row_bytes};
    plan.values = plan.keys.next(slots, sizes.tile_keys() * sizes.dv * 2);
    plan.queries = plan.values.next(q_slots, 64 * row_bytes);
    plan.stashes = plan.queries.next(sizes.groups, stash_bytes);
    plan.units = plan.stashes.next(4, PrefillPlan::kUnitBytes);
    if (plan.shared_bytes() + kReservedSharedBytes <= gpu.shared_bytes_per_sm) break;
  }
  plan.landings[0] = plan.keys;
  plan.landings[1] = plan.values;
  plan.landings[0].barriers = plan.units.next(0, 0).barriers;
  plan.landings[1].barriers = plan.landings[0].next(0, 0).barriers;
}

}  // namespace

bool PrefillPlan::suits(const Problem& problem, const GpuInfo& gpu) {
  return gpu.backend == Backend::kHopper && problem.d <= kMaxHeadSize &&
         problem.max_q_len * problem.group.value() > kMaxUnitRows;
}

// A unit of so many keys takes about as long as the decode kernel's two launches.
bool PrefillPlan::needs_help(const Problem& problem) {
  constexpr int kShortKeys = 1024;
  const Sequences& sequences = problem.sequences;
  const int64_t keys = sequences.kv_room - (sequences.kv_starts ? problem.tokens : 0);
  return sequences.q_starts && sequences.count > 1 &&
         std::min<int64_t>(keys, sequences.window) >
             problem.typical_rows() / problem.group + kShortKeys;
}

PrefillPlan PrefillPlan::of(const Problem& problem, const GpuInfo& gpu, int fewest_rows,
                            bool may_split) {
  PrefillPlan plan;
  plan.sizes = sizes_for(problem, gpu);
  if (may_split) split_if_quicker(plan, problem, gpu);
  const int64_t most_units =
      least_units(problem, plan.sizes) + int64_t{problem.sequences.count - 1} * problem.kv_heads;
  plan.blocks = plan.splits ? gpu.sms : static_cast<int>(std::min<int64_t>(gpu.sms, most_units));
  plan.fewest_rows = fewest_rows;

  const Sequences& sequences = problem.sequences;
  const int key_bytes = problem.k.row_bytes + problem.v.row_bytes;
  int64_t keys = sequences.kv_starts ? sequences.kv_room / sequences.count : sequences.kv_room;
  const int64_t band_tokens = std::min(problem.tokens, int64_t{32} * problem.max_q_len);
  plan.has_bands =
      sequences.has_lengths() && sequences.count > 1 && band_tokens * key_bytes <= kSectionBytes;
  if (plan.has_bands) keys = std::max(keys, band_tokens);
  const int64_t head_bytes = std::max<int64_t>(keys, 1) * key_bytes;
  auto heads =
      static_cast<int>(std::clamp<int64_t>(kSectionBytes / head_bytes, 1, problem.kv_heads));
  while (problem.kv_heads % heads != 0) --heads;
  plan.section_heads = Divisor(heads);
  plan.sections = problem.kv_heads / heads;
  lay_out(plan, problem, gpu);
  return plan;
}

}  // namespace nybble::attn
