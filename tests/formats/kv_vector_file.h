// Reads the files that tests/vectors/kv/README.md describes.
#pragma once

#include <string>
#include <vector>

#include "formats/vector_file.h"
#include "packdot/kv_page.h"

namespace packdot {

class KvVectorFile : public VectorFile {
 public:
  explicit KvVectorFile(VectorFile file) : VectorFile(std::move(file)) {}

  static std::vector<KvVectorFile> all(Types types);

  /// Such as "k.0.0", in order of head and then of place.
  std::vector<std::string> page_names(PageKind kind) const;
  PageHeader header(const std::string& page) const;
  KvPage page(const std::string& page, const SharedBasis& basis = {}) const;
  /// What the encoder was given: `tokens` rows of the page's head, from `first` on.
  std::vector<float> input(const std::string& page, int64_t first, int64_t tokens) const;
};

EscapeType escape_type_of(const std::string& name);

/// Row `index` of a matrix of `rows`.
template <class T>
std::span<const T> row_of(const std::vector<T>& matrix, size_t rows, size_t index) {
  return std::span(matrix).subspan(index * (matrix.size() / rows), matrix.size() / rows);
}

}  // namespace packdot
