// GPUs to plan for.
#pragma once

#include "runtime/gpu.h"

namespace nybble::test {

inline constexpr GpuInfo kH100{.capability = 90,
                               .backend = Backend::kHopper,
                               .sms = 132,
                               .shared_bytes_per_sm = 233472,
                               .has_blas = true,
                               .clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15}};

inline constexpr GpuInfo kAda{
    .capability = 89, .backend = Backend::kPortable, .sms = 128, .shared_bytes_per_sm = 102400};

}  // namespace nybble::test
