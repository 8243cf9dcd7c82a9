#include "image_parts.h"

#include "terminal.h"

namespace packdot::cli {

PartArguments::PartArguments(Arguments& arguments) {
  arguments.add("--vae", &vae, "An image model's VAE, if it is not MODEL's");
  arguments.add("--text-encoder", &text_encoder, "Its Qwen3 text encoder, if it is not MODEL's");
}

OpenImageOptions PartArguments::options(const LoraArguments& lora, const std::string& tokenizer,
                                        int threads) const {
  return {.vae = vae,
          .text_encoder = text_encoder,
          .progress = show_progress("downloading"),
          .tokenizer = tokenizer,
          .loras = lora.loras(),
          .threads = threads};
}

}  // namespace packdot::cli
