#include "layers/append.h"
#include "layers/sample.h"
#include "runtime/team.cuh"

#define NYBBLE_JOB(...) \
  template void cuda_for_each_team(Device, Stream, int64_t, int, const layers::__VA_ARGS__&);
#define NYBBLE_ROW_JOBS(T)               \
  NYBBLE_JOB(Norm<T, 1>)                 \
  NYBBLE_JOB(Norm<T, layers::kRowWidth>) \
  NYBBLE_JOB(Sample<T, 1>)               \
  NYBBLE_JOB(Sample<T, layers::kRowWidth>)

namespace nybble {

NYBBLE_JOB(Append<Float16>)
NYBBLE_JOB(Append<BFloat16>)
NYBBLE_ROW_JOBS(Float16)
NYBBLE_ROW_JOBS(BFloat16)
NYBBLE_ROW_JOBS(Float32)

}  // namespace nybble
