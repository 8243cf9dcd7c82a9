// Qwen3.5, 3.6 and 3.8, and the Bonsai models made from them.
#include "families/hybrid.h"

namespace packdot {
namespace {

void import_qwen35(HfConfig& config) {
  import_hybrid(config);
  config.write_rope_sections();
}

void describe_qwen35(SpecReader& model) {
  describe_hybrid(model, {.order = HeadOrder::Tiled}, model.mlp());
}

}  // namespace

Family qwen35_family() {
  return {.model_type = "qwen3_5",
          .architecture = "qwen35",
          .import = import_qwen35,
          .describe = describe_qwen35,
          .text_model_type = "qwen3_5_text"};
}

}  // namespace packdot
