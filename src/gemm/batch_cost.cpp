#include "gemm/batch_cost.h"

#include <algorithm>
#include <cmath>

namespace nybble::gemm {
namespace {

constexpr float real(auto value) { return static_cast<float>(value); }

// Of things that overlap: the longer one, and more where they are close.
float together(float a, float b) { return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b)); }

}  // namespace

BatchCost::BatchCost(const BatchPlan& plan, const WeightForm& weight, int64_t m, float busy_share,
                     const GpuInfo& gpu)
    : plan_(plan), layout_(weight.layout), gpu_(gpu), m_(m) {
  layout_.takes_bytes() ? fit_8_bits(busy_share, weight.has_long_epilogue)
                        : fit_16_bits(busy_share);
}

void BatchCost::fit_16_bits(float busy_share) {
  const PatchSize& patch = plan_.choice.patch;
  const float warpgroup_pairs = real(patch.tiles()) / 8;
  const float decoding = warpgroup_pairs * (layout_.bits == 4   ? 420.0F
                                            : layout_.bits == 8 ? 480.0F
                                                                : 650.0F) +
                         160;
  const float products = warpgroup_pairs * real(8 * patch.tokens);
  const float clocks = together(products, decoding);
  // The GPU slows its clock as more tensor cores draw power.
  chunk_ = clocks / (kClocksPerUs - 307 * busy_share * products / clocks);
  start_ = 1.9F;
  stream_ = real(layout_.codes_at(layout_.chunks, 0)) / kMemoryBytesPerUs *
            (plan_.token_ranges > 1 ? 1.2F : 1);
  streaming_sms_ = 0.7F;
  store_ = real(patch.sum_bytes()) / 104e3F;
  send_ = real(patch.sum_bytes()) / 26e3F;
  meet_ = 0.134F;
  take_ = real(patch.sum_bytes()) / 64e3F;
  help_ = 0.37F;
}

void BatchCost::fit_8_bits(float busy_share, bool has_long_epilogue) {
  const auto& [patch, split_k, helpers, sharing] = plan_.choice;
  const Scheme scheme = layout_.scheme;
  const float warpgroup_pairs = real(patch.tiles()) / 8;
  const float pace = scheme == Scheme::kSparse ? 0.64F
                     : scheme == Scheme::kFp8  ? 1.05F
                     : scheme == Scheme::kW4A8 ? 1.02F + 0.47F * real(layout_.block_groups)
                                               : 1;
  const float products = warpgroup_pairs * real(4 * patch.tokens) * pace;
  const float latency = 315 + (scheme == Scheme::kW4A8 ? 243 * warpgroup_pairs : 0);
  const float codes = real(patch.tiles() * layout_.code_bytes());
  const float x = real(patch.tokens * kSlabRowBytes);
  const float clocks = together(together(products, latency), (codes + x) / 82);

  // L2 gives x at half the cost of weights, and both more slowly once there are several bands.
  const bool shares_weights = sharing == Sharing::kWeights;
  const float from_l2 =
      (codes / (shares_weights ? 2.0F : 1) + x / (sharing == Sharing::kX ? 4.0F : 2)) *
      (plan_.token_ranges * (shares_weights ? 2 : 1) > BatchPlan::kBand ? 1.5F : 1);
  chunk_ = together(clocks / (kClocksPerUs - 99 * busy_share * products / clocks),
                    from_l2 * busy_share / 96e3F);
  start_ = plan_.choice.cluster() > 1 ? 1.8F : 1.57F;
  late_start_ = 1;
  stream_ =
      (real(layout_.codes_at(layout_.chunks, 0)) + real(2 * kTileRows * layout_.tiles) * real(m_)) /
      kMemoryBytesPerUs * (plan_.token_ranges > 1 ? 1.06F : 1);
  streaming_sms_ = 0.3F;
  store_ = real(patch.sum_bytes()) / (has_long_epilogue ? 38e3F : 66e3F);
  send_ = real(patch.sum_bytes()) / 21e3F;
  meet_ = 0.085F;
  take_ = real(patch.sum_bytes()) / 61e3F;
  help_ = -0.31F;
}

LastWave BatchCost::share_out(int owners, int helpers) const {
  constexpr float kSignalUs = 1.5F;
  const float per_owner = real(helpers) / real(owners);
  const float gives = helpers % owners == 0 ? 1 : 1 / per_owner + 1;
  const float spare = real(layout_.chunks) - (gives * (take_ + 0.2F) + kSignalUs) / chunk_;
  const int share = std::max(0, static_cast<int>(std::lround(spare / (1 + per_owner))));
  const int tail = std::min(share * helpers / owners, layout_.chunks - 1);
  if (tail == 0) return {};
  return {ceil_div(tail * owners, share), owners, tail, share};
}

float BatchCost::total() const {
  const float split_k = real(plan_.choice.split_k);
  const LastWave& last = plan_.last_wave;
  float waves = real(ceil_div<int64_t>(plan_.whole_patches, plan_.clusters));
  float chunks = waves * real(plan_.block_chunks[0].count);
  float finish = split_k > 1 ? send_ * (split_k - 1) / split_k + meet_ * split_k : 0;
  if (last.owners > 0) {
    waves += 1;
    chunks += real(layout_.chunks - last.tail);
    finish = help_ + real(ceil_div(last.tail, last.share) + (last.tail % last.share != 0)) * take_;
  }
  const float sms = real(plan_.clusters * plan_.choice.cluster()) / real(gpu_.sms);
  const float multiply = chunks * chunk_;
  const float stream = stream_ * std::max(1.0F, streaming_sms_ / sms);
  // A crew has half the warps for its last epilogue, and hides most of the others.
  const float stores =
      plan_.choice.patch.crews > 1 ? 1.6F * store_ + 0.4F * (waves - 1) : waves * store_ / split_k;
  return start_ + late_start_ * std::max(0.0F, 2 * sms - 1) + std::max(stream, multiply) +
         0.18F * std::min(stream, multiply) + finish + stores;
}

}  // namespace nybble::gemm
