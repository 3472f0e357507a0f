#include "attention/mla_kernel.cuh"

namespace nybble::attn {

template void launch_instance<Float16>(const Params<MlaPlan>&, Stream);
template void launch_instance<BFloat16>(const Params<MlaPlan>&, Stream);
template void launch_instance<E4M3>(const Params<MlaPlan>&, Stream);

}  // namespace nybble::attn
