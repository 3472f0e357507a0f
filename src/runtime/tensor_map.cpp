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

CUtensorMap make_tensor_map(const MappedMatrix& matrix) {
  static const auto encode = find_encoder();
  const std::array<cuuint64_t, 2> shape{
      static_cast<cuuint64_t>(matrix.row_bytes / matrix.word_bytes),
      static_cast<cuuint64_t>(matrix.rows)};
  const auto stride = static_cast<cuuint64_t>(matrix.stride_bytes);
  const std::array<cuuint32_t, 2> box{
      static_cast<cuuint32_t>(matrix.box_row_bytes / matrix.word_bytes),
      static_cast<cuuint32_t>(matrix.box_rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map;
  const CUresult result = encode(
      &map,
      matrix.word_bytes == 8 ? CU_TENSOR_MAP_DATA_TYPE_UINT64 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
      const_cast<void*>(matrix.data), shape.data(), &stride, box.data(), steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE,
      matrix.swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
      CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw DeviceError(concat("CUDA failed while describing a tensor: error ", result));
  }
  return map;
}

}  // namespace nybble
