#include "families/streamed.h"

namespace packdot {
namespace {

void describe_qwen4moe(SpecReader& model) { describe_streamed(model, hybrid_experts(model)); }

}  // namespace

Family qwen4moe_family() {
  return {.model_type = "qwen4_moe",
          .architecture = "qwen4moe",
          .import = import_streamed_experts,
          .describe = describe_qwen4moe,
          .has_experts = true,
          .text_model_type = "qwen4_moe_text",
          .defaults = R"({"indexer_n_heads": 4})"};
}

}  // namespace packdot
