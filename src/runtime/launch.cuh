#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "runtime/cuda.h"
#include "runtime/gpu.h"

namespace nybble {

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;  ///< Blocks in a cluster, along x.

  /// Whether the kernel may start before the previous one has ended. It must then call
  /// `ptx::wait_for_previous_kernel` in every block, before it writes anything and before it reads
  /// anything but a packed weight.
  bool overlaps = true;
};

/// `device` must be current.
template <auto Kernel, class Params>
void launch_kernel(const LaunchShape& shape, const Params& params, Device device, Stream stream) {
  static std::atomic<uint64_t> prepared_devices{0};
  const uint64_t bit = device.cuda_index < 64 ? uint64_t{1} << device.cuda_index : 0;
  if (!(prepared_devices.load(std::memory_order_acquire) & bit)) {
    check_cuda(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    gpu_info(device).shared_bytes_per_sm - kReservedSharedBytes),
               "raising a kernel's shared memory limit");
    // Kernels can share an SM only if they agree on its split between L1 and shared memory.
    check_cuda(cudaFuncSetAttribute(Kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                    cudaSharedmemCarveoutMaxShared),
               "setting a kernel's shared memory carve-out");
    prepared_devices.fetch_or(bit, std::memory_order_release);
  }

  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = shape.overlaps;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  const cudaLaunchConfig_t config{shape.grid, dim3(shape.threads), size_t(shape.shared_bytes),
                                  stream,     attributes,          shape.cluster > 1 ? 2u : 1u};
  check_cuda(cudaLaunchKernelEx(&config, Kernel, params), "launching a kernel");
}

}  // namespace nybble
