// A family says how its settings become a ModelSpec. docs/families.md has a worked example.
#pragma once

#include <string_view>
#include <vector>

#include "families/hf_config.h"
#include "families/spec_reader.h"

namespace packdot {

struct Family {
  std::string_view model_type;    ///< in config.json
  std::string_view architecture;  ///< in GGUF
  /// Turns config.json into GGUF's keys.
  void (*import)(HfConfig& config);
  /// Turns those into a spec. Null if the architecture is another family's.
  void (*describe)(SpecReader& model) = nullptr;
  bool has_experts = false;
  /// If the family also takes pictures: the model_type in its `text_config`, or of its text alone.
  std::string_view text_model_type;
  /// In JSON: what transformers assumes where config.json is silent, if `import` does not say.
  std::string_view defaults = "{}";
};

std::vector<Family>& families();

/// These two refuse an unknown name.
const Family& family_of_architecture(std::string_view name);
const Family& family_of_model_type(std::string_view name);

/// All that the metadata tells, which leaves out the vocabulary and the arrangement of the tensors.
/// Refuses every key that could change the result and that the family did not read.
ModelSpec spec_of(const Metadata& metadata);

/// Refuses a context that ModelSpec::unplaced_window rules out.
void check_context(const ModelSpec& spec, int context);

}  // namespace packdot
