#include "nybble/device.h"

#include "runtime/check.h"
#include "runtime/gpu.h"

namespace nybble {

bool built_with_cuda() { return kBuiltWithCuda; }

Backend backend_for(Device device) {
  if (!device.is_cuda()) return Backend::kCpu;
  if constexpr (kBuiltWithCuda) {
    return gpu_info(device).backend;
  }
  return Backend::kNone;
}

Backend require_backend(const char* op, Device device) {
  const Backend backend = backend_for(device);
  if (backend != Backend::kNone) return backend;
  if constexpr (kBuiltWithCuda) {
    throw DeviceError(concat(op, ": ", device, " is sm_", gpu_info(device).capability,
                             ", but the GPU kernels need sm_80 or newer"));
  } else {
    throw DeviceError(
        concat(op, ": the data is on ", device, ", but nybble was built without nvcc"));
  }
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.is_cuda() ? stream << "cuda:" << device.cuda_index : stream << "cpu";
}

std::ostream& operator<<(std::ostream& stream, Backend backend) {
  switch (backend) {
    case Backend::kCpu: return stream << "cpu";
    case Backend::kPortable: return stream << "portable";
    case Backend::kHopper: return stream << "hopper";
    case Backend::kNone: break;
  }
  return stream << "none";
}

}  // namespace nybble
