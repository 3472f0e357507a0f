#include "runtime/tensor_map.h"

#include <cudaTypedefs.h>

#include <array>

#include "runtime/check.h"
#include "runtime/cuda.h"

namespace nybble {
namespace {

// Looked up at run time, so that the library loads on a machine without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                              cudaEnableDefault),
             "looking up cuTensorMapEncodeTiled");
  if (function == nullptr) throw DeviceError("the CUDA driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

CUtensorMap make_tensor_map(const void* data, int element_bytes,
                            std::initializer_list<MappedDimension> dimensions) {
  static const auto encode = find_encoder();
  constexpr int kMaxRank = 5;
  std::array<cuuint64_t, kMaxRank> sizes{};
  std::array<cuuint64_t, kMaxRank> strides{};
  std::array<cuuint32_t, kMaxRank> box{};
  const std::array<cuuint32_t, kMaxRank> steps{1, 1, 1, 1, 1};
  cuuint32_t rank = 0;
  for (const MappedDimension& dimension : dimensions) {
    sizes.at(rank) = dimension.size;
    strides.at(rank) = dimension.stride_bytes;
    box.at(rank++) = dimension.box;
  }
  CUtensorMap map;
  const CUresult result = encode(
      &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
      rank, const_cast<void*>(data), sizes.data(), strides.data() + 1, box.data(), steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE,
      box[0] * element_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw DeviceError(concat("CUDA failed while describing a tensor: error ", result));
  }
  return map;
}

}  // namespace nybble
