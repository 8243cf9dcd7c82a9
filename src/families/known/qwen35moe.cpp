#include "families/hybrid.h"

namespace packdot {
namespace {

void import_qwen35moe(HfConfig& config) {
  import_hybrid(config);
  import_hybrid_experts(config);
  config.write_rope_sections();
  check(config.fields.flag("norm_topk_prob", true),
        "norm_topk_prob is false, but transformers always normalises the shares of this family");
}

void describe_qwen35moe(SpecReader& model) {
  describe_hybrid(model, {.order = HeadOrder::Tiled}, hybrid_experts(model));
}

}  // namespace

Family qwen35moe_family() {
  return {.model_type = "qwen3_5_moe",
          .architecture = "qwen35moe",
          .import = import_qwen35moe,
          .describe = describe_qwen35moe,
          .has_experts = true,
          .text_model_type = "qwen3_5_moe_text"};
}

}  // namespace packdot
