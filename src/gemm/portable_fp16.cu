#include "gemm/portable_launch.cuh"

namespace nybble::gemm {

template void launch_instance<Float16>(const Params<PortablePlan>&, Device, Stream);

}  // namespace nybble::gemm
