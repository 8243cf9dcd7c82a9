# Provides xgrammar as packdot_xgrammar. No distribution has it, so the first build makes it.
if(NOT PACKDOT_GRAMMAR)
  return()
endif()

set(default_root "$ENV{PACKDOT_XGRAMMAR_ROOT}")
if(NOT default_root)
  set(default_root ${PROJECT_BINARY_DIR}/xgrammar)
endif()
set(PACKDOT_XGRAMMAR_ROOT ${default_root} CACHE PATH "Where scripts/install-xgrammar puts xgrammar")
set(library ${PACKDOT_XGRAMMAR_ROOT}/lib/libxgrammar.a)
add_custom_target(packdot_install_xgrammar
  COMMAND ${PROJECT_SOURCE_DIR}/scripts/install-xgrammar ${PACKDOT_XGRAMMAR_ROOT}
  BYPRODUCTS ${library} COMMENT "Checking xgrammar" VERBATIM)

add_library(packdot_xgrammar INTERFACE)
add_dependencies(packdot_xgrammar packdot_install_xgrammar)
target_include_directories(packdot_xgrammar SYSTEM INTERFACE ${PACKDOT_XGRAMMAR_ROOT}/include)
target_link_libraries(packdot_xgrammar INTERFACE ${library})
