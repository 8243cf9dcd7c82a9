#pragma once

#include <array>
#include <cstdint>
#include <filesystem>

#include "packdot/metadata.h"

namespace packdot {

/// What a tokenizer is read from, where they exist.
inline constexpr std::array kTokenizerFiles = {"generation_config.json", "tokenizer.json",
                                               "tokenizer_config.json",  "special_tokens_map.json",
                                               "chat_template.jinja",    "chat_template.json"};

/// Adds a tokenizer.json, with the settings and chat templates beside it, to `metadata` under their
/// GGUF keys. The tokens are padded to the embedding's `vocabulary` rows. Refuses a tokenizer that
/// those keys cannot describe.
void import_tokenizer(const std::filesystem::path& path, int64_t vocabulary, Metadata& metadata);

}  // namespace packdot
