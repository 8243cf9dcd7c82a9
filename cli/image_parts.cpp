#include "image_parts.h"

#include <fmt/format.h>

#include "terminal.h"

namespace packdot::cli {

PartArguments::PartArguments(Arguments& arguments) {
  arguments.add("--vae", &vae, "An image model's VAE, if it is not MODEL's");
  arguments.add("--text-encoder", &text_encoder, "Its Qwen3 text encoder, if it is not MODEL's");
  arguments.add_repeatable("--lora", &loras, "A LoRA file to merge into its transformer");
  arguments.add("--lora-scale", &lora_scales, "A factor for each of those, as in 1,0.5");
}

OpenImageOptions PartArguments::options(const std::string& tokenizer, int threads) const {
  if (!lora_scales.empty() && lora_scales.size() != loras.size()) {
    throw UsageError(fmt::format("--lora-scale needs a factor for each --lora, so {}, not {}",
                                 loras.size(), lora_scales.size()));
  }
  OpenImageOptions options = {.vae = vae,
                              .text_encoder = text_encoder,
                              .progress = show_progress("downloading"),
                              .tokenizer = tokenizer,
                              .threads = threads};
  for (size_t i = 0; i < loras.size(); ++i)
    options.loras.push_back({loras[i], lora_scales.empty() ? 1 : lora_scales[i]});
  return options;
}

}  // namespace packdot::cli
