#include "families/family.h"

namespace packdot {

/// GGUF counts it as a Llama.
Family mistral_family() {
  return {.model_type = "mistral", .architecture = "llama", .import = [](HfConfig& config) {
            config.read_decoder({.context = 131072});
            config.read_window(0, 4096);
          }};
}

}  // namespace packdot
