#include "attention/prefill_kernel.cuh"

namespace nybble::attn {

template void launch_instance<BFloat16>(const Params<PrefillPlan>&, Stream);

}  // namespace nybble::attn
