#include "attention/token_kernel.cuh"

namespace nybble::attn {

template void launch_instance<Float16>(const TokenParams&, Stream);
template void launch_instance<BFloat16>(const TokenParams&, Stream);

}  // namespace nybble::attn
