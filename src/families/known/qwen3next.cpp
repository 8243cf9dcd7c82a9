#include "families/hybrid.h"

namespace packdot {
namespace {

void import_qwen3next(HfConfig& config) {
  import_hybrid(config);
  import_hybrid_experts(config);
  if (!config.fields.flag("norm_topk_prob", true)) config.set("expert_weights_norm", false);
}

void describe_qwen3next(SpecReader& model) {
  describe_hybrid(model, {.gates = Fusion::ByKeyHead}, hybrid_experts(model));
}

}  // namespace

Family qwen3next_family() {
  return {.model_type = "qwen3_next",
          .architecture = "qwen3next",
          .import = import_qwen3next,
          .describe = describe_qwen3next,
          .has_experts = true};
}

}  // namespace packdot
