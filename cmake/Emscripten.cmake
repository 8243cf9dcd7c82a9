# What a build for browsers needs in place of the system's libraries.

# The exceptions that JavaScript emulates cannot cross a call that waits.
add_compile_options(-fwasm-exceptions -msimd128)
add_link_options(-fwasm-exceptions)
set(CMAKE_POSITION_INDEPENDENT_CODE OFF)
# web/CMakeLists.txt names the layers that must be fast.
set(CMAKE_CXX_FLAGS_RELEASE "-Oz -DNDEBUG")

# packdot_host_headers(TARGET HEADER): a library that is only headers serves any processor. Its own
# folder or file is linked alone, since its neighbours would hide those of Emscripten's C library.
function(packdot_host_headers target header)
  find_path(found ${header} PATHS /usr/local/include /usr/include PATH_SUFFIXES eigen3
    NO_CMAKE_FIND_ROOT_PATH NO_CACHE REQUIRED)
  string(REGEX MATCH "^[^/]+" name ${header})
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include)
  file(CREATE_LINK ${found}/${name} ${PROJECT_BINARY_DIR}/include/${name} SYMBOLIC)
  add_library(${target} INTERFACE IMPORTED GLOBAL)
  target_include_directories(${target} INTERFACE ${PROJECT_BINARY_DIR}/include)
endfunction()

packdot_host_headers(fmt::fmt fmt/core.h)
target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY)
packdot_host_headers(nlohmann_json::nlohmann_json nlohmann/json.hpp)
packdot_host_headers(Eigen3::Eigen Eigen/Core)
packdot_host_headers(packdot::xxhash xxhash.h)

# packdot_javascript(LAYER FILE): FILE defines functions that the layer declares extern "C".
function(packdot_javascript layer file)
  set(path ${CMAKE_CURRENT_SOURCE_DIR}/${file})
  target_link_options(packdot_${layer} PUBLIC --js-library=${path})
  foreach(property LINK_DEPENDS INTERFACE_LINK_DEPENDS)
    set_property(TARGET packdot_${layer} APPEND PROPERTY ${property} ${path})
  endforeach()
endfunction()
