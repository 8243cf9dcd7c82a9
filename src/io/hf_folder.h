#pragma once

#include <filesystem>
#include <string_view>

#include "packdot/checkpoint.h"

namespace packdot {

/// Holds the reason why a folder's tokenizer could not be read, for whatever needs one to give.
inline constexpr std::string_view kTokenizerRefusalKey = "packdot.tokenizer_refusal";

/// A Hugging Face model with safetensors weights, as its GGUF file would have it.
Checkpoint open_hf_folder(const std::filesystem::path& folder);

}  // namespace packdot
