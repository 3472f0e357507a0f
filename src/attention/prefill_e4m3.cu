#include "attention/prefill_kernel.cuh"

namespace nybble::attn {

template void launch_instance<E4M3>(const Params<PrefillPlan>&, Stream);

}  // namespace nybble::attn
