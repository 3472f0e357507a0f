#include "gemm/batch_launch.cuh"

namespace nybble::gemm {

template void launch_byte_batch<Scheme::kFp8>(const Params<BatchPlan>&, Device, Stream);

}  // namespace nybble::gemm
