#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "io/input_file.h"

namespace packdot {

inline constexpr const char* kSafetensorsFile = "model.safetensors";
inline constexpr const char* kSafetensorsIndex = "model.safetensors.index.json";

/// Maps and checks one file. The tensors come in the order of their data.
std::vector<StoredTensor> read_safetensors(const std::filesystem::path& path);

/// The files that the index of a sharded model names, each once. They lie beside it.
std::vector<std::string> safetensors_shards(const std::filesystem::path& index);

}  // namespace packdot
