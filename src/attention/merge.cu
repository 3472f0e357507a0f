#include "attention/merge.h"
#include "runtime/for_each.cuh"

namespace nybble {

template void cuda_for_each(Device, Stream, int64_t, const attn::MergeResults&);

}  // namespace nybble
