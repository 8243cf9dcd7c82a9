cmake_minimum_required(VERSION 3.22)
project(packdot VERSION 0.1.0 LANGUAGES CXX)

set(PACKDOT_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO for where a GPU is")
option(PACKDOT_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(PACKDOT_WERROR "Treat warnings as errors" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Cuda.cmake)
include(cmake/Targets.cmake)

add_subdirectory(src)
add_subdirectory(cli)
if(PACKDOT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
