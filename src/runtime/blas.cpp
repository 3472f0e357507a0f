#include "runtime/blas.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include <map>
#include <memory>
#include <mutex>

#include "runtime/check.h"

namespace nybble {
namespace {

void* library() {
  static void* const handle =
      dlopen(concat("libcublasLt.so.", CUBLAS_VER_MAJOR).c_str(), RTLD_NOW | RTLD_LOCAL);
  return handle;
}

#define NYBBLE_BLAS(name)                                                                      \
  ([] {                                                                                        \
    static const auto function = reinterpret_cast<decltype(&(name))>(dlsym(library(), #name)); \
    return function;                                                                           \
  }())

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw DeviceError(concat("cuBLASLt failed: ", NYBBLE_BLAS(cublasLtGetStatusString)(status)));
}

// Handles are never destroyed: at exit, CUDA may be gone before them.
cublasLtHandle_t handle_for(Device device) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = handles[device.cuda_index];
  if (handle == nullptr) check(NYBBLE_BLAS(cublasLtCreate)(&handle));
  return handle;
}

// cuBLASLt counts by columns, so to it this is the matrix's transpose.
cublasLtMatrixLayoutOpaque_t describe(const TensorView& matrix) {
  const cudaDataType type = matrix.dtype == DType::kFloat32   ? CUDA_R_32F
                            : matrix.dtype == DType::kFloat16 ? CUDA_R_16F
                                                              : CUDA_R_16BF;
  cublasLtMatrixLayoutOpaque_t layout;
  check(NYBBLE_BLAS(cublasLtMatrixLayoutInit_internal)(
      &layout, sizeof layout, type, matrix.shape[1], matrix.shape[0], matrix.strides[0]));
  return layout;
}

uint32_t alignment_of(const TensorView& matrix) {
  const uintptr_t bits =
      reinterpret_cast<uintptr_t>(matrix.data) | matrix.strides[0] * size_of(matrix.dtype) | 256U;
  return bits & -bits;
}

}  // namespace

bool has_blas() { return library() != nullptr; }

bool blas_multiply(const BlasProduct& product, Stream stream) {
  TensorView weight = product.weight;
  const bool is_transposed = weight.strides[1] != 1;
  if (is_transposed) {
    std::swap(weight.shape[0], weight.shape[1]);
    std::swap(weight.strides[0], weight.strides[1]);
  }
  auto a = describe(weight);
  auto b = describe(product.x);
  auto d = describe(product.out);

  cublasLtMatmulDescOpaque_t operation;
  check(NYBBLE_BLAS(cublasLtMatmulDescInit_internal)(&operation, sizeof operation,
                                                     CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
    check(NYBBLE_BLAS(cublasLtMatmulDescSetAttribute)(
        &operation, name, static_cast<const void*>(&value), sizeof value));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, is_transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
  if (product.bias != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias);
  }

  void* workspace = product.workspace.data();
  size_t workspace_bytes = product.workspace.size();
  if (std::align(256, 1, workspace, workspace_bytes) == nullptr) workspace_bytes = 0;
  cublasLtMatmulPreferenceOpaque_t preference;
  check(NYBBLE_BLAS(cublasLtMatmulPreferenceInit_internal)(&preference, sizeof preference));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
    check(
        NYBBLE_BLAS(cublasLtMatmulPreferenceSetAttribute)(&preference, name, &value, sizeof value));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_bytes});
  // The other schemes round partial sums to the output's dtype.
  if (product.out.dtype != DType::kFloat32)
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(weight));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(product.x));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(product.out));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(product.out));

  cublasLtHandle_t handle = handle_for(weight.device);
  cublasLtMatmulHeuristicResult_t best;
  int found = 0;
  const cublasStatus_t search = NYBBLE_BLAS(cublasLtMatmulAlgoGetHeuristic)(
      handle, &operation, &a, &b, &d, &d, &preference, 1, &best, &found);
  if (search != CUBLAS_STATUS_SUCCESS || found == 0) return false;

  const float one = 1;
  const float zero = 0;
  check(NYBBLE_BLAS(cublasLtMatmul)(handle, &operation, &one, weight.data, &a, product.x.data, &b,
                                    &zero, product.out.data, &d, product.out.data, &d, &best.algo,
                                    workspace, workspace_bytes, stream));
  return true;
}

}  // namespace nybble
