// The files of a Hugging Face folder besides its config.json, its weights and its vocabulary. Each
// function adds what it finds to `metadata`, under the GGUF keys.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "packdot/metadata.h"

namespace packdot {

inline constexpr const char* kModelCard = "README.md";
/// Older releases of ModelOpt state their quantisation only here.
inline constexpr const char* kModelOptFile = "hf_quant_config.json";
inline constexpr const char* kTemplateFolder = "additional_chat_templates";

/// The makers' sampling settings, from generation_config.json.
void import_generation_config(const std::filesystem::path& folder, Metadata& metadata);

/// The name and the licence. `source_name` is config.json's `_name_or_path`. A local folder's own
/// name may be private, and is never used.
void import_model_card(const std::filesystem::path& folder, std::string_view source_name,
                       Metadata& metadata);

/// The default chat template and the named ones. `config` is tokenizer_config.json.
void import_chat_templates(const std::filesystem::path& folder, const nlohmann::json& config,
                           Metadata& metadata);

}  // namespace packdot
