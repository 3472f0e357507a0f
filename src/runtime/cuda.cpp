#include "runtime/cuda.h"

#include <vector>

#include "runtime/check.h"
#include "runtime/for_each.h"
#include "runtime/gpu.h"

namespace nybble {
namespace {

std::vector<GpuInfo> query_gpus() {
  int count = 0;
  check_cuda(cudaGetDeviceCount(&count), "counting devices");
  std::vector<GpuInfo> gpus;
  for (int index = 0; index < count; ++index) {
    const auto get = [index](cudaDeviceAttr attribute) {
      int value = 0;
      check_cuda(cudaDeviceGetAttribute(&value, attribute, index), "reading device attributes");
      return value;
    };
    gpus.push_back({
        .capability =
            10 * get(cudaDevAttrComputeCapabilityMajor) + get(cudaDevAttrComputeCapabilityMinor),
        .sms = get(cudaDevAttrMultiProcessorCount),
        .shared_bytes_per_sm = get(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
    });
  }
  return gpus;
}

}  // namespace

void check_cuda(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so a later call must not find it again.
  throw DeviceError(concat("CUDA failed while ", action, ": ", cudaGetErrorString(error)));
}

const GpuInfo& gpu_info(Device device) {
  static const std::vector<GpuInfo> gpus = query_gpus();
  if (static_cast<size_t>(device.cuda_index) >= gpus.size()) {
    throw DeviceError(concat(device, " does not exist: there are ", gpus.size(), " GPUs"));
  }
  return gpus[device.cuda_index];
}

void cuda_synchronize(Device device, Stream stream) {
  const DeviceGuard guard(device);
  check_cuda(cudaStreamSynchronize(stream), "waiting for the stream");
}

DeviceGuard::DeviceGuard(Device device) {
  check_cuda(cudaGetDevice(&previous_), "reading the current device");
  switched_ = previous_ != device.cuda_index;
  // Also on the current device: this gives a new thread the context that driver calls need.
  check_cuda(cudaSetDevice(device.cuda_index), "selecting the device");
}

DeviceGuard::~DeviceGuard() {
  if (switched_) cudaSetDevice(previous_);
}

}  // namespace nybble
