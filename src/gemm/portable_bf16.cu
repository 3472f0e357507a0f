#include "gemm/portable_launch.cuh"

namespace nybble::gemm {

template void launch_instance<BFloat16>(const Params<PortablePlan>&, Device, Stream);

}  // namespace nybble::gemm
