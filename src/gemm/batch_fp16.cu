#include "gemm/batch_launch.cuh"

namespace nybble::gemm {

template void launch_instance<Float16>(const Params<BatchPlan>&, Device, Stream);

}  // namespace nybble::gemm
