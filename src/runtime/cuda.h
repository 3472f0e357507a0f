// Error handling and device selection around the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include "nybble/device.h"

namespace nybble {

/// Throws a DeviceError that says what was being done.
void check_cuda(cudaError_t error, const char* action);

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
