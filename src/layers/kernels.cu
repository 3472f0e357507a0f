#include "device/team.cuh"
#include "layers/append.h"

#define NYBBLE_JOB(...) \
  template void cuda_for_each_team(Device, Stream, int64_t, int, const layers::__VA_ARGS__&);
#define NYBBLE_NORMS(T)         \
  NYBBLE_JOB(Norm<T, 1, false>) \
  NYBBLE_JOB(Norm<T, 1, true>)  \
  NYBBLE_JOB(Norm<T, layers::kRowWidth, false>) NYBBLE_JOB(Norm<T, layers::kRowWidth, true>)

namespace nybble {

NYBBLE_JOB(Append<Float16>)
NYBBLE_JOB(Append<BFloat16>)
NYBBLE_NORMS(Float16)
NYBBLE_NORMS(BFloat16)
NYBBLE_NORMS(Float32)

}  // namespace nybble
