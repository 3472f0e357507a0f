#include "gemm/portable_launch.cuh"

namespace nybble::gemm {

template void launch_instance<AnyFormat>(const Params<PortablePlan>&, Device, Stream);

}  // namespace nybble::gemm
