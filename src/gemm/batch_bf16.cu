#include "gemm/batch_launch.cuh"

namespace nybble::gemm {

template void launch_instance<BFloat16>(const Params<BatchPlan>&, Device, Stream);

}  // namespace nybble::gemm
