# Each file in known/ defines `Family NAME_family()`, and needs no other mention.
file(GLOB known CONFIGURE_DEPENDS known/*.cpp)
foreach(file ${known})
  get_filename_component(name ${file} NAME_WE)
  string(APPEND declarations "Family ${name}_family();\n")
  string(APPEND calls "${name}_family(), ")
endforeach()
file(CONFIGURE OUTPUT known_families.cpp CONTENT [[
#include "families/family.h"

namespace packdot {
@declarations@
std::vector<Family>& families() {
  static std::vector<Family> all = {@calls@};
  return all;
}
}
]])

packdot_layer(families
  SOURCES declarations.cpp family.cpp gemma.cpp hf_config.cpp hybrid.cpp rotation.cpp
          spec_reader.cpp streamed.cpp tensor_roles.cpp tensor_table.cpp
          ${known} ${CMAKE_CURRENT_BINARY_DIR}/known_families.cpp
  USES packdot_ops nlohmann_json::nlohmann_json)
