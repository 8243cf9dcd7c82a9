// Models in one safetensors file, as ComfyUI's users have them.
#pragma once

#include <filesystem>

#include "packdot/checkpoint.h"

namespace packdot::flux {

/// Matrices in FP8 stay packed, with their scales if they have any.
Checkpoint open_single_file(const std::filesystem::path& path);

/// A Qwen3 model without a config, whose sizes come from its tensors. It has no tokenizer.
Checkpoint open_single_text_encoder(const std::filesystem::path& path);

}  // namespace packdot::flux
