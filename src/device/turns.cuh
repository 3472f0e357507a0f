// Lets a block's warpgroups use the tensor cores one after another, so that each does its other
// work under another's products. It takes the named barriers from 1 on.
#pragma once

#include "ptx/sync.cuh"

namespace nybble {

template <int kWarpgroups>
class Turns {
 public:
  __device__ explicit Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) pass();
  }

  __device__ void wait() const {
    if constexpr (kWarpgroups > 1) ptx::named_barrier(1 + warpgroup_, 256);
  }

  __device__ void pass() const {
    if constexpr (kWarpgroups > 1) ptx::pass_named_barrier(1 + (warpgroup_ + 1) % kWarpgroups, 256);
  }

 private:
  int warpgroup_;
};

}  // namespace nybble
