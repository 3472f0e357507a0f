include(FetchContent)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.18.0.tar.gz
  FIND_PACKAGE_ARGS NAMES GTest
)
set(INSTALL_GTEST OFF)
FetchContent_MakeAvailable(googletest)

add_executable(nybble_tests
  attention_test.cpp
  bytes_test.cpp
  cpu_test.cpp
  decoder_test.cpp
  formats_test.cpp
  linear_test.cpp
  plan_test.cpp
  support.cpp
  validation_test.cpp
)
target_link_libraries(nybble_tests PRIVATE nybble nybble_internal GTest::gtest_main)
if(NYBBLE_CUDA)
  target_sources(nybble_tests PRIVATE gpu_test.cpp)
endif()
