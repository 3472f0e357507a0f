add_library(nybble STATIC
  attention/attention.cpp
  attention/cpu.cpp
  attention/decode_plan.cpp
  attention/merge.cpp
  attention/mla_plan.cpp
  attention/prefill_plan.cpp
  attention/problem.cpp
  attention/shares.cpp
  attention/token_plan.cpp
  ffn/calibration.cpp
  ffn/feed_forward.cpp
  ffn/layer.cpp
  formats/column_order.cpp
  formats/weight.cpp
  gemm/batch_cost.cpp
  gemm/batch_plan.cpp
  gemm/blas_plan.cpp
  gemm/call.cpp
  gemm/cpu.cpp
  gemm/decode_plan.cpp
  gemm/linear.cpp
  gemm/plan.cpp
  gemm/portable_plan.cpp
  gemm/problem.cpp
  gemm/strip_plan.cpp
  gemm/x_quantizer.cpp
  layers/append.cpp
  layers/norm.cpp
  layers/sample.cpp
  runtime/check.cpp
  runtime/cpu_vectors.cpp
  runtime/device.cpp
)
add_library(nybble::nybble ALIAS nybble)
target_compile_features(nybble PUBLIC cxx_std_20)  # Users compile the headers with nvcc too.
target_include_directories(nybble PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
)

# What code that includes the headers under src/ needs: the library, its tests and its benchmarks.
add_library(nybble_internal INTERFACE)
target_include_directories(nybble_internal INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(nybble_internal INTERFACE NYBBLE_WITH_CUDA=$<BOOL:${NYBBLE_CUDA}>)
target_link_libraries(nybble_internal INTERFACE OpenMP::OpenMP_CXX)
target_link_libraries(nybble PRIVATE $<BUILD_INTERFACE:nybble_internal> OpenMP::OpenMP_CXX)

# The CPU kernel's products are exact or fused on purpose. Elsewhere, fusing would make the
# quantizer's codes depend on the processor. Without traps, conversions that branch are vectorised.
target_compile_options(nybble PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off -fno-trapping-math>)
set_source_files_properties(attention/cpu.cpp gemm/cpu.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
# For runtime/cpu_vectors.h: Clang's `flatten` inlines only one level of calls.
set_property(SOURCE attention/cpu.cpp gemm/cpu.cpp gemm/x_quantizer.cpp layers/norm.cpp
             layers/sample.cpp APPEND
             PROPERTY COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:Clang>:-mllvm;-inline-threshold=50000>")

if(NYBBLE_CUDA)
  add_library(nybble_hopper OBJECT
    attention/mla.cu
    attention/prefill_bf16.cu
    attention/prefill_e4m3.cu
    attention/prefill_fp16.cu
    attention/token.cu
    gemm/batch_bf16.cu
    gemm/batch_fp16.cu
    gemm/batch_fp8.cu
    gemm/batch_sparse.cu
    gemm/batch_w4a8.cu
    gemm/batch_w8a8.cu
    gemm/decode_bf16.cu
    gemm/decode_bytes.cu
    gemm/decode_fp16.cu
    runtime/clusters.cu
  )
  set_target_properties(nybble_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_include_directories(nybble_hopper PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(nybble_hopper PRIVATE nybble_internal)

  target_sources(nybble PRIVATE
    $<TARGET_OBJECTS:nybble_hopper>
    attention/decode_bf16.cu
    attention/decode_e4m3.cu
    attention/decode_fp16.cu
    attention/launch.cpp
    attention/merge.cu
    attention/merge_parts.cu
    attention/tile_copy.cpp
    device/signals.cpp
    formats/packing.cu
    gemm/blas.cu
    gemm/gather.cu
    gemm/launch.cpp
    gemm/padded_out.cu
    gemm/portable_bf16.cu
    gemm/portable_bytes.cu
    gemm/portable_fp16.cu
    gemm/strip.cu
    gemm/x_quantizer.cu
    layers/kernels.cu
    layers/sample.cu
    runtime/blas.cpp
    runtime/cuda.cpp
    runtime/tensor_map.cpp
  )
  target_link_libraries(nybble_internal INTERFACE CUDA::cudart_static)
  target_link_libraries(nybble PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
  target_compile_options(nybble_internal INTERFACE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--extended-lambda;-Xptxas=-warn-spills>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fvisibility=hidden;-Xfatbin=-compress-all>"
  )
endif()
