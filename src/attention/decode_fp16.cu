#include "attention/decode_kernel.cuh"

namespace nybble::attn {

template void launch_instance<Float16>(const Params<DecodePlan>&, Stream);

}  // namespace nybble::attn
