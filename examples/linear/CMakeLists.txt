cmake_minimum_required(VERSION 3.25)
project(nybble_example LANGUAGES CXX)

find_package(nybble REQUIRED)
add_executable(linear main.cpp)
target_link_libraries(linear PRIVATE nybble::nybble)
