set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
# An enclosing project that names no build type would get kernels too slow to use.
add_compile_options("$<$<CONFIG:>:-O3;-DNDEBUG>")

# Most of the compiler's time goes to headers, so a target's sources are compiled together.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

find_program(PACKDOT_CCACHE ccache)
if(PACKDOT_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # With paths relative to the source, the copy that pip builds finds what a checkout compiled.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${PACKDOT_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

# Ops are written with designated initialisers that leave optional operands out.
set(packdot_warnings -Wall -Wextra -Wno-missing-field-initializers)
if(PACKDOT_WERROR)
  list(APPEND packdot_warnings -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${packdot_warnings}>")

if(EMSCRIPTEN)
  include(cmake/Emscripten.cmake)
  return()
endif()

if(CMAKE_HOST_APPLE)
  # Homebrew links these nowhere that is searched, and Apple's compiler comes without OpenMP.
  execute_process(COMMAND brew --prefix OUTPUT_VARIABLE homebrew OUTPUT_STRIP_TRAILING_WHITESPACE)
  list(APPEND CMAKE_PREFIX_PATH ${homebrew}/opt/libomp ${homebrew}/opt/libedit ${homebrew})
endif()

find_package(fmt QUIET)
find_package(Eigen3 QUIET NO_MODULE)
# Debian's xxHash has no CMake package, and only its header is used.
find_path(xxHash_INCLUDE_DIR xxhash.h)
foreach(found fmt_FOUND Eigen3_FOUND xxHash_INCLUDE_DIR)
  if(NOT ${found})
    string(REGEX REPLACE "_.*" "" library ${found})
    message(FATAL_ERROR "${library} was not found. On Debian, Ubuntu or macOS, "
      "`scripts/install-packages build` installs it and the other libraries that packdot needs.")
  endif()
endforeach()
add_library(packdot::xxhash INTERFACE IMPORTED GLOBAL)
target_include_directories(packdot::xxhash INTERFACE ${xxHash_INCLUDE_DIR})

find_package(OpenMP REQUIRED COMPONENTS CXX)
