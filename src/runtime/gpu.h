// Facts about a GPU, as plain values that planning can use without CUDA.
#pragma once

#include "nybble/device.h"

namespace nybble {

/// Code under `if constexpr (kBuiltWithCuda)` may call functions that only .cu files define.
inline constexpr bool kBuiltWithCuda = NYBBLE_WITH_CUDA;

/// The driver keeps this much shared memory for every resident block.
inline constexpr int kReservedSharedBytes = 1024;

struct GpuInfo {
  int capability = 0;  ///< 90 for sm_90.
  int sms = 0;
  int shared_bytes_per_sm = 0;
};

/// Queried once per device.
const GpuInfo& gpu_info(Device device);

/// Like `backend_for`, but throws a DeviceError that says why there is none.
Backend require_backend(const char* op, Device device);

}  // namespace nybble
