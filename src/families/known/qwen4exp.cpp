#include "families/streamed.h"

namespace packdot {
namespace {

void describe_qwen4exp(SpecReader& model) { describe_streamed(model, hybrid_experts(model), true); }

}  // namespace

Family qwen4exp_family() {
  return {.model_type = "qwen4_exp",
          .architecture = "qwen4exp",
          .import = import_streamed_experts,
          .describe = describe_qwen4exp,
          .has_experts = true,
          .text_model_type = "qwen4_exp_text"};
}

}  // namespace packdot
