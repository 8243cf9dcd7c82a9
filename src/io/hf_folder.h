#pragma once

#include <filesystem>

#include "packdot/checkpoint.h"

namespace packdot {

/// A Hugging Face model with safetensors weights, as its GGUF file would have it.
Checkpoint open_hf_folder(const std::filesystem::path& folder,
                          const std::filesystem::path& tokenizer_folder);
/// Its metadata alone.
Metadata read_hf_metadata(const std::filesystem::path& folder);

}  // namespace packdot
