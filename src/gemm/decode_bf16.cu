#include "gemm/decode_launch.cuh"

namespace nybble::gemm {

template void launch_decode_as<BFloat16>(const DecodeParams&, Device, Stream);

}  // namespace nybble::gemm
