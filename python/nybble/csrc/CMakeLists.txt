find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY
)

add_library(nybble_ops MODULE
  attention_ops.cpp convert.cpp decoder_ops.cpp feed_forward_ops.cpp linear_ops.cpp weight_ops.cpp
)
target_include_directories(nybble_ops SYSTEM PRIVATE ${torch_folder}/include)
# The stable ABI of torch 2.10, which every later version keeps.
target_compile_definitions(nybble_ops PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_options(nybble_ops PRIVATE -L${torch_folder}/lib)
# libtorch brings in torch's CUDA half where there is one, so it is needed though no symbol says so.
target_link_libraries(nybble_ops PRIVATE nybble -Wl,--no-as-needed torch_cpu torch)
target_link_options(nybble_ops PRIVATE -Wl,--exclude-libs,ALL)
install(TARGETS nybble_ops DESTINATION nybble)
