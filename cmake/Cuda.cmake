# Sets PACKDOT_HAS_CUDA, and enables the language where it is true.
set(PACKDOT_HAS_CUDA OFF)
if(PACKDOT_CUDA STREQUAL "AUTO")
  execute_process(COMMAND nvidia-smi -L RESULT_VARIABLE no_gpu OUTPUT_QUIET ERROR_QUIET)
  if(no_gpu)
    message(STATUS "CUDA: off, no GPU found (-DPACKDOT_CUDA=ON builds it anyway)")
    return()
  endif()
elseif(NOT PACKDOT_CUDA)
  return()
endif()

find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  if(PACKDOT_CUDA STREQUAL "AUTO")
    message(WARNING "CUDA: off. There is a GPU, but the CUDA toolkit (12.1 or newer) is missing.")
    return()
  endif()
  message(FATAL_ERROR "PACKDOT_CUDA is on, but nvcc was not found: install the CUDA toolkit")
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Machine code for Ampere, Ada and Hopper; the driver compiles the PTX for anything newer.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # these do not know that nvcc has C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
find_package(CUDAToolkit 12.1 REQUIRED)  # for cvt.satfinite
set(PACKDOT_HAS_CUDA ON)
