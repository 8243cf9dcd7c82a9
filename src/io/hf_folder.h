#pragma once

#include <filesystem>
#include <functional>

#include "families/hf_config.h"
#include "packdot/checkpoint.h"

namespace packdot {

HfConfig read_hf_config(const std::filesystem::path& folder);

/// Refuses an adapter without its base, and a file that changes what the weights mean.
void refuse_weight_changes(const std::function<bool(const char* name)>& has_file);

/// A Hugging Face model with safetensors weights, as its GGUF file would have it.
Checkpoint open_hf_folder(const std::filesystem::path& folder,
                          const std::filesystem::path& tokenizer_folder);
/// Its metadata alone.
Metadata read_hf_metadata(const std::filesystem::path& folder);

}  // namespace packdot
