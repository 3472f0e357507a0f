// The GPU instances of packing.h and scans.h.
#include "formats/scans.h"
#include "runtime/for_each.cuh"

namespace nybble {

template void cuda_for_each(Device, Stream, int64_t, const Pack<GivenCodes>&);
template void cuda_for_each(Device, Stream, int64_t, const Pack<RoundedValues>&);
template void cuda_for_each(Device, Stream, int64_t, const Unpack&);
template std::optional<Finding> cuda_find_first(Device, Stream, int64_t, const OutOfRange&);
template std::optional<Finding> cuda_find_first(Device, Stream, int64_t, const BrokenPattern&);
template float cuda_find_max(Device, Stream, int64_t, const Magnitudes&);

}  // namespace nybble
