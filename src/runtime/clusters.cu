#include <cuda_runtime.h>

#include "runtime/cuda.h"
#include "runtime/gpu.h"

namespace nybble {
namespace {

// Never launched. CUDA answers questions about occupancy only for a kernel.
__global__ void occupant() {}

}  // namespace

int count_clusters(int size, int shared_bytes_per_sm) {
  const int shared_bytes = shared_bytes_per_sm - kReservedSharedBytes;
  check_cuda(
      cudaFuncSetAttribute(occupant, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
      "raising a kernel's shared memory limit");
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  const cudaLaunchConfig_t config{dim3(size), dim3(32), size_t(shared_bytes), nullptr, &cluster, 1};
  int count = 0;
  check_cuda(cudaOccupancyMaxActiveClusters(&count, occupant, &config), "counting clusters");
  return count;
}

}  // namespace nybble
