// Runs one host-and-device function over a range of indices, on either kind of device.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>

#include "nybble/device.h"
#include "runtime/gpu.h"

namespace nybble {

/// An index that a search stopped at, and the value there.
struct Finding {
  int64_t index = 0;
  float value = 0;
};

// Defined in for_each.cuh, and instantiated beside each function in a .cu file.
template <class Function>
void cuda_for_each(Device device, Stream stream, int64_t count, const Function& function);
template <class Search>
std::optional<Finding> cuda_find_first(Device device, Stream stream, int64_t count,
                                       const Search& search);
template <class Function>
float cuda_find_max(Device device, Stream stream, int64_t count, const Function& function);
void cuda_synchronize(Device device, Stream stream);
void cuda_copy(Device device, Stream stream, void* target, const void* source, size_t bytes);

/// Calls `function(index)` for every index below `count`, in any order.
template <class Function>
void for_each(Device device, Stream stream, int64_t count, const Function& function) {
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) return cuda_for_each(device, stream, count, function);
  }
#pragma omp parallel for schedule(static)
  for (int64_t index = 0; index < count; ++index) function(index);
}

/// The lowest index whose `search.value(index)` makes `search.matches` true. Waits for `stream`.
template <class Search>
std::optional<Finding> find_first(Device device, Stream stream, int64_t count,
                                  const Search& search) {
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) return cuda_find_first(device, stream, count, search);
  }
  int64_t first = count;
#pragma omp parallel for schedule(static) reduction(min : first)
  for (int64_t index = 0; index < count; ++index) {
    if (search.matches(search.value(index))) first = std::min(first, index);
  }
  if (first == count) return std::nullopt;
  return Finding{first, search.value(first)};
}

/// The largest `function(index)`, none of which is negative or NaN. Waits for `stream`.
template <class Function>
float find_max(Device device, Stream stream, int64_t count, const Function& function) {
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) return cuda_find_max(device, stream, count, function);
  }
  float largest = 0;
#pragma omp parallel for schedule(static) reduction(max : largest)
  for (int64_t index = 0; index < count; ++index) largest = std::max(largest, function(index));
  return largest;
}

/// Copies between the host and `device`, either way, and waits for `stream`.
inline void copy_bytes(Device device, Stream stream, void* target, const void* source,
                       size_t bytes) {
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) return cuda_copy(device, stream, target, source, bytes);
  }
  std::memcpy(target, source, bytes);
}

inline void synchronize(Device device, Stream stream) {
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) cuda_synchronize(device, stream);
  }
}

}  // namespace nybble
