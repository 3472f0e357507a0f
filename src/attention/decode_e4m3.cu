#include "attention/decode_kernel.cuh"

namespace nybble::attn {

template void launch_instance<E4M3>(const Params<DecodePlan>&, Stream);

}  // namespace nybble::attn
