#pragma once

#include <ostream>

struct CUstream_st;

namespace nybble {

/// The same type as `cudaStream_t`. The CPU back end ignores it and finishes before it returns.
using Stream = CUstream_st*;

/// The host, or one CUDA device.
struct Device {
  int cuda_index = -1;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {index}; }

  constexpr bool is_cuda() const { return cuda_index >= 0; }
  bool operator==(const Device&) const = default;
};

enum class Backend { kNone, kCpu, kPortable, kHopper };

/// Whether this build holds GPU kernels.
bool built_with_cuda();

/// The back end that operators use on `device`, or `kNone` if this build has none for it. With
/// `NYBBLE_BACKEND=portable` in the environment, a Hopper GPU gets the portable one.
Backend backend_for(Device device);

std::ostream& operator<<(std::ostream& stream, Device device);
std::ostream& operator<<(std::ostream& stream, Backend backend);

}  // namespace nybble
