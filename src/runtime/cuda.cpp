#include "runtime/cuda.h"

#include <cstdlib>
#include <mutex>
#include <vector>

#include "runtime/check.h"
#include "runtime/for_each.h"
#include "runtime/gpu.h"

namespace nybble {
namespace {

Backend choose_backend(int capability) {
  const char* variable = std::getenv("NYBBLE_BACKEND");
  const std::string_view wish = variable != nullptr ? variable : "";
  if (!wish.empty() && wish != "portable") {
    throw InvalidArgument(
        concat("NYBBLE_BACKEND is '", wish, "', but must be 'portable' or not set"));
  }
  if (capability == 90 && wish.empty()) return Backend::kHopper;
  return capability >= 80 ? Backend::kPortable : Backend::kNone;
}

GpuInfo query_gpu(Device device) {
  const auto get = [device](cudaDeviceAttr attribute) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, attribute, device.cuda_index),
               "reading device attributes");
    return value;
  };
  const int capability =
      10 * get(cudaDevAttrComputeCapabilityMajor) + get(cudaDevAttrComputeCapabilityMinor);
  return {.capability = capability,
          .backend = choose_backend(capability),
          .sms = get(cudaDevAttrMultiProcessorCount),
          .shared_bytes_per_sm = get(cudaDevAttrMaxSharedMemoryPerMultiprocessor)};
}

struct KnownGpu {
  std::once_flag queried;
  GpuInfo info;
};

std::vector<KnownGpu> count_gpus() {
  int count = 0;
  check_cuda(cudaGetDeviceCount(&count), "counting devices");
  return std::vector<KnownGpu>(count);
}

}  // namespace

void check_cuda(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so a later call must not find it again.
  throw DeviceError(concat("CUDA failed while ", action, ": ", cudaGetErrorString(error)));
}

const GpuInfo& gpu_info(Device device) {
  static std::vector<KnownGpu> gpus = count_gpus();
  if (static_cast<size_t>(device.cuda_index) >= gpus.size()) {
    throw DeviceError(concat(device, " does not exist: there are ", gpus.size(), " GPUs"));
  }
  KnownGpu& gpu = gpus[device.cuda_index];
  // Only for the devices in use: counting clusters needs a context.
  std::call_once(gpu.queried, [&] {
    gpu.info = query_gpu(device);
    if (gpu.info.backend != Backend::kHopper) return;
    const DeviceGuard guard(device);
    for (int size = 1; size <= kMaxCluster; ++size) {
      gpu.info.clusters[size] = count_clusters(size, gpu.info.shared_bytes_per_sm);
    }
  });
  return gpu.info;
}

void cuda_synchronize(Device device, Stream stream) {
  const DeviceGuard guard(device);
  check_cuda(cudaStreamSynchronize(stream), "waiting for the stream");
}

void cuda_copy(Device device, Stream stream, void* target, const void* source, size_t bytes) {
  const DeviceGuard guard(device);
  check_cuda(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream), "copying");
  cuda_synchronize(device, stream);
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
