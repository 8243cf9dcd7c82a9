#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "packdot/metadata.h"

namespace packdot {

/// What the config.json of a Llama or Qwen model says.
struct HfConfig {
  std::string architecture;
  std::string source_name;  ///< `_name_or_path`
  int64_t layers = 0;
  int64_t width = 0;
  int64_t ffn_width = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t vocabulary = 0;
  int64_t context = 0;
  bool tied = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool ffn_bias = false;

  Metadata metadata;              ///< the settings, under their GGUF keys
  std::vector<float> rope_freqs;  ///< that tensor, if the model needs it
};

/// Refuses, by name, every setting that packdot would get wrong.
HfConfig read_hf_config(const std::filesystem::path& folder);

}  // namespace packdot
