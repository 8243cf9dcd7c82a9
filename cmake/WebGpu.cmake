# Finds wgpu-native, which has no CMake files of its own, as packdot_wgpu_native.
if(NOT PACKDOT_WEBGPU OR EMSCRIPTEN)
  return()
endif()

set(PACKDOT_WGPU_ROOT "" CACHE PATH "The folder with wgpu-native's include/ and lib/")
find_library(PACKDOT_WGPU_LIBRARY wgpu_native HINTS ${PACKDOT_WGPU_ROOT} PATH_SUFFIXES lib)
find_path(PACKDOT_WGPU_INCLUDE wgpu.h HINTS ${PACKDOT_WGPU_ROOT} PATH_SUFFIXES include include/webgpu)
if(NOT PACKDOT_WGPU_LIBRARY OR NOT EXISTS ${PACKDOT_WGPU_INCLUDE}/webgpu.h)
  message(FATAL_ERROR "PACKDOT_WEBGPU is on, but wgpu-native 27 and its webgpu.h were not found: "
    "run `make webgpu`, or set PACKDOT_WGPU_ROOT")
endif()

add_library(packdot_wgpu_native SHARED IMPORTED GLOBAL)
set_target_properties(packdot_wgpu_native PROPERTIES
  IMPORTED_LOCATION ${PACKDOT_WGPU_LIBRARY} IMPORTED_NO_SONAME ON
  INTERFACE_INCLUDE_DIRECTORIES ${PACKDOT_WGPU_INCLUDE})
# No system has the library, so what is installed goes on using it from there.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
