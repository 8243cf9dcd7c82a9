#pragma once

#include <cstdint>
#include <filesystem>

#include "packdot/metadata.h"

namespace packdot {

/// Adds the tokenizer and chat template of a Hugging Face folder to `metadata`, under their GGUF
/// keys, with the tokens padded to the embedding's `vocabulary` rows. Does nothing for a folder
/// without tokenizer.json, and refuses a tokenizer that those keys cannot describe.
void import_tokenizer(const std::filesystem::path& folder, int64_t vocabulary, Metadata& metadata);

}  // namespace packdot
