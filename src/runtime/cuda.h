// Error handling and device selection around the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include "nybble/device.h"

namespace nybble {

/// Throws a DeviceError that says what was being done.
void check_cuda(cudaError_t error, const char* action);

/// How many clusters of `size` blocks the current device runs at once, each block taking an SM.
int count_clusters(int size, int shared_bytes_per_sm);

/// Makes a device current until the end of the scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_ = 0;
  bool switched_ = false;
};

}  // namespace nybble
