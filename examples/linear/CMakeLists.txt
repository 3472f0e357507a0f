cmake_minimum_required(VERSION 4.4)
project(nybble_example LANGUAGES CXX)

# An installed nybble if find_package finds one, and else its sources.
include(FetchContent)
FetchContent_Declare(nybble SOURCE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/../.. FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(nybble)

add_executable(linear main.cpp)
target_link_libraries(linear PRIVATE nybble::nybble)
