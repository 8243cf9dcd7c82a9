// What the readers of model files share.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/check.h"
#include "core/file_range.h"
#include "core/memory.h"
#include "packdot/checkpoint.h"
#include "packdot/files.h"
#include "packdot/utf8.h"

namespace packdot {

inline std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// True also of a broken link, which must be refused and not taken for a file that was left out.
bool is_present(const std::filesystem::path& path);

/// Opens a file that passes check_download, and holds it among the inputs.
FileRange open_input(const std::filesystem::path& path);

/// Calls `work`, and puts `subject` before the message of any Error that it throws.
template <class Work>
auto about(std::string_view subject, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    fail_like(error, "{}: {}", subject, error.what());
  }
}

/// The product of the extents. Refuses one that is negative or beyond any file.
int64_t element_count(std::span<const int64_t> shape);

/// A tensor of any rank is a matrix whose rows run along its last extent.
inline int64_t row_length(std::span<const int64_t> shape) {
  return shape.empty() ? 1 : shape.back();
}
inline int64_t row_count(std::span<const int64_t> shape) {
  return shape.empty() ? 1 : element_count(shape.first(shape.size() - 1));
}

/// Some converters put this before the names of an image model's tensors, even where that makes
/// them longer than GGUF allows.
inline constexpr std::string_view kDiffusionPrefix = "model.diffusion_model.";

/// For the type of a tensor.
inline bool is_float_type(std::string_view type) {
  return type == "f32" || type == "f16" || type == "bf16";
}

/// Nothing for a type that packdot cannot read.
std::optional<Format> known_format(std::string_view type);

/// A tensor where its file has it.
struct StoredTensor {
  std::string name;
  std::vector<int64_t> shape;    ///< slowest-varying first
  std::string type;              ///< in lower case: "q4_k", "i8"
  std::optional<Format> format;  ///< absent if packdot cannot compute with the type
  FileRange data;

  PackedMatrix matrix() const;
  CheckpointTensor lazy() const;
};

}  // namespace packdot
