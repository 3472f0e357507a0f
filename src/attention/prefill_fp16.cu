#include "attention/prefill_kernel.cuh"

namespace nybble::attn {

template void launch_instance<Float16>(const Params<PrefillPlan>&, Stream);

}  // namespace nybble::attn
