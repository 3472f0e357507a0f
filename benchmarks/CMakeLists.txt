foreach(name host_time linear_plans)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE nybble nybble_internal)
endforeach()
