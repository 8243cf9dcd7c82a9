# Compiles for macOS on Arm, with the compiler and the headers that scripts/test-macos gets.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_CXX_COMPILER $ENV{PACKDOT_ZIG} c++ -target aarch64-macos.13.0 -mcpu=apple_m1)
set(CMAKE_CXX_FLAGS_INIT "-g0 -fno-sanitize=undefined")

# The libraries that CMake finds there are for Linux, so nothing can be linked.
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_INSTALL_NAME_TOOL true)
set(CMAKE_RANLIB true CACHE FILEPATH "")
set(libraries $ENV{PACKDOT_MACOS_ROOT})
set(CMAKE_FIND_ROOT_PATH ${libraries})
set(CMAKE_PREFIX_PATH /)
foreach(kind INCLUDE LIBRARY PACKAGE)
  set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
set(ENV{PKG_CONFIG_LIBDIR} ${libraries}/lib/pkgconfig)

set(Iconv_IS_BUILT_IN ON)
set(OpenMP_CXX_FLAGS "-Xclang -fopenmp" CACHE STRING "")
set(OpenMP_CXX_LIB_NAMES omp CACHE STRING "")
set(OpenMP_omp_LIBRARY ${libraries}/lib/libomp.so CACHE FILEPATH "")
