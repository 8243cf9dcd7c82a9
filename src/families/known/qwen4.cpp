#include "families/streamed.h"

namespace packdot {
namespace {

void describe_qwen4(SpecReader& model) { describe_streamed(model, model.mlp()); }

}  // namespace

Family qwen4_family() {
  return {.model_type = "qwen4",
          .architecture = "qwen4",
          .import = import_streamed,
          .describe = describe_qwen4,
          .text_model_type = "qwen4_text",
          .defaults = R"({"indexer_n_heads": 16})"};
}

}  // namespace packdot
