// A safetensors file of conformance vectors.
#pragma once

#include <cstring>
#include <filesystem>
#include <initializer_list>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "io/input_file.h"

namespace packdot {

class VectorFile {
 public:
  using Types = std::initializer_list<std::string_view>;

  explicit VectorFile(const std::filesystem::path& path);

  /// Those of the `wanted` types in one folder of the vectors. Refuses a folder that holds none at
  /// all, or one of a type that is not `known`.
  static std::vector<VectorFile> all(std::string_view folder, Types known, Types wanted);

  const std::string& name() const { return name_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }
  nlohmann::json json(const std::string& key) const;
  int64_t number(const std::string& key) const { return std::stoll(metadata_.at(key)); }

  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  const std::vector<int64_t>& shape(const std::string& name) const {
    return tensors_.at(name).shape;
  }
  std::span<const std::byte> bytes(const std::string& name) const {
    return contents_.at(name).bytes;
  }
  std::vector<float> floats(const std::string& name) const;
  template <class T>
  std::vector<T> elements(const std::string& name) const {
    const std::span<const std::byte> stored = bytes(name);
    std::vector<T> values(stored.size() / sizeof(T));
    std::memcpy(values.data(), stored.data(), stored.size());
    return values;
  }

 private:
  std::string name_;
  std::map<std::string, std::string> metadata_;
  std::map<std::string, StoredTensor> tensors_;
  std::map<std::string, FileBytes> contents_;
};

std::vector<float> floats_of(std::span<const std::byte> bytes, DType type);

}  // namespace packdot
