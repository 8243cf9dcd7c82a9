packdot_layer(capi
  SOURCES boundary.cpp cache.cpp device.cpp engine.cpp formats.cpp language.cpp ops.cpp
  USES packdot_calibration packdot_engine)
target_compile_definitions(packdot_capi PRIVATE PACKDOT_VERSION="${PROJECT_VERSION}")

# The shared library: the C API, and the C++ API of every layer that was built.
add_library(packdot_shared SHARED)
add_library(packdot::packdot ALIAS packdot_shared)

foreach(layer core formats ops runtime families io text models calibration hub engine png capi)
  if(TARGET packdot_${layer})
    # From an archive, the linker would take only the objects that something calls.
    target_sources(packdot_shared PRIVATE $<TARGET_OBJECTS:packdot_${layer}>)
    target_link_libraries(packdot_shared PRIVATE packdot_${layer})
  endif()
endforeach()

target_include_directories(packdot_shared
  INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(packdot_shared PUBLIC cxx_std_20)
if(APPLE)
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.txt)
  target_link_options(packdot_shared PRIVATE LINKER:-exported_symbols_list,${exports})
else()
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  target_link_options(packdot_shared
    PRIVATE LINKER:--version-script=${exports},--exclude-libs,ALL,--no-undefined)
endif()
# The C++ structs change their layout from one minor release to the next.
set_target_properties(packdot_shared PROPERTIES
  OUTPUT_NAME packdot EXPORT_NAME packdot
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} LINK_DEPENDS ${exports})
if(NOT PACKDOT_INSTALL)
  set_target_properties(packdot_shared PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
