#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "io/input_file.h"
#include "packdot/metadata.h"

namespace packdot {

/// A GGUF file as it is stored: every key as written, and the raw bytes of tensors of any type.
struct GgufFile {
  Metadata metadata;
  std::vector<StoredTensor> tensors;
};

/// Maps and checks a file. Given any part of a split one, it joins them all and drops the `split.`
/// keys.
GgufFile read_gguf(const std::filesystem::path& path);

/// What the start of one file says, or nothing if its header is not all there yet. The tensors have
/// no data.
std::optional<GgufFile> peek_gguf(const std::filesystem::path& path);

}  // namespace packdot
