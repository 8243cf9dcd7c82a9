#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "io/input_file.h"

namespace packdot {

/// The weights in a folder are one file, or shards with an index. transformers' stem is "model".
struct SafetensorsNames {
  explicit SafetensorsNames(const std::string& stem = "model")
      : file(stem + ".safetensors"), index(file + ".index.json") {}

  std::string file;
  std::string index;
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// Opens and checks one file. The tensors come in the order of their data.
std::vector<StoredTensor> read_safetensors(const std::filesystem::path& path);

/// The texts under `__metadata__` in its header.
std::map<std::string, std::string> read_safetensors_metadata(const std::filesystem::path& path);

StoredTensors read_safetensors_folder(const std::filesystem::path& folder,
                                      const SafetensorsNames& names);

/// The files that the index of a sharded model names, each once. They lie beside it.
std::vector<std::string> safetensors_shards(const std::filesystem::path& index);

}  // namespace packdot
