#include "gemm/decode_launch.cuh"

namespace nybble::gemm {

template void launch_instance<Float16>(const Params<DecodePlan>&, Device, Stream);

}  // namespace nybble::gemm
