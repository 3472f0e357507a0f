#include "gemm/decode_launch.cuh"

namespace nybble::gemm {

template void launch_instance<AnyFormat>(const Params<DecodePlan>&, Device, Stream);

}  // namespace nybble::gemm
