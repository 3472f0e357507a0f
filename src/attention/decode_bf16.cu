#include "attention/decode_kernel.cuh"

namespace nybble::attn {

template void launch_instance<BFloat16>(const Params<DecodePlan>&, Stream);

}  // namespace nybble::attn
