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

CUtensorMap make_tensor_map(const MappedTensor& tensor) {
  static const auto encode = find_encoder();
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, tensor.data, tensor.shape.data(),
             tensor.stride_bytes.data(), tensor.box.data(), steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw DeviceError(concat("CUDA failed while describing a tensor: error ", result));
  }
  return map;
}

}  // namespace nybble
