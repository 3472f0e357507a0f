// Facts about a GPU, as plain values that planning can use without CUDA.
#pragma once

#include <array>
#include <cstdint>

#include "nybble/device.h"

namespace nybble {

/// Code under `if constexpr (kBuiltWithCuda)` may call functions that only .cu files define.
inline constexpr bool kBuiltWithCuda = NYBBLE_WITH_CUDA;

/// The driver keeps this much shared memory for every resident block.
inline constexpr int kReservedSharedBytes = 1024;

// Measured on an H100, for planners' estimates.
inline constexpr float kMemoryBytesPerUs = 3.2e6F;
inline constexpr float kClocksPerUs = 1980;

inline constexpr int kMaxCluster = 8;

/// The strides of a tensor copy are below this many bytes.
inline constexpr int64_t kCopyStrideLimit = int64_t{1} << 40;

struct GpuInfo {
  int capability = 0;  ///< 90 for sm_90.
  Backend backend = Backend::kNone;
  int sms = 0;
  int shared_bytes_per_sm = 0;
  bool is_capped = false;     ///< Whether the GPU has more SMs, which extra blocks would run on.
  bool has_blas = false;      ///< Whether plans may use cuBLASLt.
  bool is_invariant = false;  ///< Whether all plans must add up a row's terms in one order.

  /// How many clusters of each size run at once, at one block an SM. The SMs come in unequal sets,
  /// which a cluster cannot span.
  std::array<int, kMaxCluster + 1> clusters{};

  /// For a block that leaves room for another, and for a third with next to no shared memory.
  constexpr int half_sm_bytes() const {
    return (shared_bytes_per_sm - 3 * kReservedSharedBytes - 256) / 2;
  }
};

/// Queried once per device.
const GpuInfo& gpu_info(Device device);

/// Like `backend_for`, but throws a DeviceError that says why there is none.
Backend require_backend(const char* op, Device device);

}  // namespace nybble
