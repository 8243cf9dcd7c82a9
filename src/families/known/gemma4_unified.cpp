#include "families/family.h"

namespace packdot {

Family gemma4_unified_family() {
  // The 12B takes pictures and sound in another way, but its text is Gemma 4's.
  return {.model_type = "gemma4_unified",
          .architecture = "gemma4",
          .import = [](HfConfig& config) { family_of_architecture("gemma4").import(config); },
          .text_model_type = "gemma4_unified_text",
          .defaults = R"({"tie_word_embeddings": true})"};
}

}  // namespace packdot
