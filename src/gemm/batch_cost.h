// What a batch plan takes, in microseconds. The constants are fitted to timings on an H100.
#pragma once

#include "gemm/batch_plan.h"

namespace nybble::gemm {

class BatchCost {
 public:
  /// `plan` has its choice and its patches. `busy_share` of the SMs work at a time.
  BatchCost(const BatchPlan& plan, const WeightForm& weight, int64_t m, float busy_share,
            const GpuInfo& gpu);

  /// Gives helpers so many chunks that they end just before the owners need their sums.
  LastWave share_out(int owners, int helpers) const;

  /// Of the plan as it is now.
  float total() const;

 private:
  void fit_16_bits(float busy_share);
  void fit_8_bits(float busy_share, bool has_long_epilogue);

  const BatchPlan& plan_;
  const Layout& layout_;
  const GpuInfo& gpu_;
  int64_t m_;

  float start_ = 0;
  float late_start_ = 0;     // More, for blocks that must wait for an SM of the previous kernel.
  float stream_ = 0;         // All that comes from memory.
  float streaming_sms_ = 0;  // The share of them that it takes to keep the memory busy.
  float chunk_ = 0;
  float store_ = 0;
  float send_ = 0;  // A whole patch's sums, within a cluster.
  float meet_ = 0;  // For each block that takes part in that.
  float take_ = 0;  // A helper's sums, for their owner.
  float help_ = 0;  // What else helpers add.
};

}  // namespace nybble::gemm
