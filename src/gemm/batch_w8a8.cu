#include "gemm/batch_launch.cuh"

namespace nybble::gemm {

template void launch_byte_batch<Scheme::kW8A8>(const Params<BatchPlan>&, Device, Stream);

}  // namespace nybble::gemm
