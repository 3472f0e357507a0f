#include "gemm/decode_launch.cuh"

namespace nybble::gemm {

template void launch_instance<BFloat16>(const Params<DecodePlan>&, Device, Stream);

}  // namespace nybble::gemm
