#pragma once

namespace packdot::peft {

inline constexpr const char* kConfig = "adapter_config.json";
inline constexpr const char* kWeights = "adapter_model.safetensors";
inline constexpr const char* kPickle = "adapter_model.bin";

/// Whether a folder or a repository has any part of an adapter.
bool has_adapter(const auto& has_file) {
  return has_file(kConfig) || has_file(kWeights) || has_file(kPickle);
}

}  // namespace packdot::peft
