#include "gemm/strip_kernel.cuh"

namespace nybble::gemm {

template void launch_instance<Float16>(const Params<StripPlan>&, Device, Stream);
template void launch_instance<BFloat16>(const Params<StripPlan>&, Device, Stream);
template void launch_instance<Float32>(const Params<StripPlan>&, Device, Stream);

}  // namespace nybble::gemm
