include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/nybble)
install(TARGETS nybble EXPORT nybble-targets)
install(DIRECTORY include/nybble TYPE INCLUDE)
install(EXPORT nybble-targets NAMESPACE nybble:: DESTINATION ${package_folder})
configure_file(cmake/nybble-config.cmake.in nybble-config.cmake @ONLY)
write_basic_package_version_file(nybble-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/nybble-config.cmake
              ${PROJECT_BINARY_DIR}/nybble-config-version.cmake
        DESTINATION ${package_folder})
