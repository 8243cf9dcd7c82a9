if(NOT PACKDOT_COMMAND)
  message(FATAL_ERROR "PACKDOT_PYTHON needs PACKDOT_COMMAND")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(packdot_python STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN packdot
  bindings/adapters.cpp bindings/arrays.cpp bindings/caches.cpp bindings/checkpoints.cpp bindings/devices.cpp
  bindings/engine.cpp bindings/images.cpp bindings/language.cpp bindings/matrices.cpp
  bindings/module.cpp bindings/ops.cpp bindings/pages.cpp bindings/pictures.cpp bindings/requests.cpp
  bindings/threads.cpp)
set_property(SOURCE bindings/module.cpp
  PROPERTY COMPILE_DEFINITIONS PACKDOT_VERSION="${PROJECT_VERSION}")
packdot_front_end(packdot_python packdot_calibration packdot_engine packdot_png)
target_link_libraries(packdot_python PRIVATE packdot_command)
if(NOT APPLE)
  # This also keeps its CUDA runtime apart from PyTorch's.
  target_link_options(packdot_python PRIVATE LINKER:--exclude-libs,ALL)
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/packdot)
set_target_properties(packdot_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN)

if(NOT SKBUILD)
  # The build folder then holds the whole package, which the tests import.
  file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/packdot packdot/*)
  file(MAKE_DIRECTORY ${package})
  foreach(module ${modules})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/packdot/${module} ${package}/${module} SYMBOLIC)
  endforeach()
  return()
endif()

install(TARGETS packdot_python LIBRARY DESTINATION packdot)
option(PACKDOT_BUNDLE_OPENMP "Put libgomp in the wheel" OFF)
if(PACKDOT_BUNDLE_OPENMP)
  # auditwheel would rename it, and PyTorch's copy would then keep a second team of threads, whose
  # spinning takes the cores from the first. Under its own name, whichever loads first serves both.
  file(REAL_PATH ${OpenMP_gomp_LIBRARY} openmp)
  install(FILES ${openmp} DESTINATION packdot RENAME libgomp.so.1)
endif()
