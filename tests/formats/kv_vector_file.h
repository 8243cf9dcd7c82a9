// Reads the files that tests/vectors/kv/README.md describes.
#pragma once

#include <cstring>
#include <filesystem>
#include <initializer_list>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "io/input_file.h"
#include "packdot/kv_page.h"

namespace packdot {

class KvVectorFile {
 public:
  explicit KvVectorFile(const std::filesystem::path& path);

  /// Those of the given types. Refuses a folder that holds no vectors, or one of an unknown type.
  static std::vector<KvVectorFile> all(std::initializer_list<std::string_view> types);

  const std::string& name() const { return name_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }
  nlohmann::json json(const std::string& key) const;
  int64_t number(const std::string& key) const { return std::stoll(metadata_.at(key)); }

  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  const std::vector<int64_t>& shape(const std::string& name) const {
    return tensors_.at(name).shape;
  }
  std::vector<float> floats(const std::string& name) const;
  template <class T>
  std::vector<T> elements(const std::string& name) const {
    const std::span<const std::byte> bytes = tensors_.at(name).data;
    std::vector<T> values(bytes.size() / sizeof(T));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }

  /// Such as "k.0.0", in order of head and then of place.
  std::vector<std::string> page_names(PageKind kind) const;
  PageHeader header(const std::string& page) const;
  KvPage page(const std::string& page, const SharedBasis& basis = {}) const;
  /// What the encoder was given: `tokens` rows of the page's head, from `first` on.
  std::vector<float> input(const std::string& page, int64_t first, int64_t tokens) const;

 private:
  std::string name_;
  std::map<std::string, std::string> metadata_;
  std::map<std::string, StoredTensor> tensors_;
};

std::vector<float> floats_of(std::span<const std::byte> bytes, DType type);
EscapeType escape_type_of(const std::string& name);

/// Row `index` of a matrix of `rows`.
template <class T>
std::span<const T> row_of(const std::vector<T>& matrix, size_t rows, size_t index) {
  return std::span(matrix).subspan(index * (matrix.size() / rows), matrix.size() / rows);
}

}  // namespace packdot
