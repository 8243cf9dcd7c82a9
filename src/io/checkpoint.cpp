#include "packdot/checkpoint.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "core/check.h"
#include "io/gguf_reader.h"
#include "io/gguf_types.h"
#include "io/hf_folder.h"

namespace packdot {
namespace {

/// oxibonsai's converter puts `llm.` where the architecture's name belongs.
void adopt_llm_keys(Checkpoint& checkpoint) {
  Metadata& metadata = checkpoint.metadata;
  const std::optional<std::string> architecture = metadata.text("general.architecture");
  if (!architecture || metadata.find("llm.block_count") == nullptr) return;
  Metadata renamed;
  for (const auto& [key, value] : metadata.entries()) {
    const std::string name = key.starts_with("llm.") ? *architecture + key.substr(3) : key;
    if (name == key || metadata.find(name) == nullptr) renamed.set(name, value);
  }
  // The default head size, the width over the heads, is wrong for some of these models.
  const CheckpointTensor* norm = checkpoint.find("blk.0.attn_q_norm.weight");
  for (const char* key : {".attention.key_length", ".attention.value_length"}) {
    if (norm != nullptr && renamed.find(*architecture + key) == nullptr) {
      renamed.set(*architecture + key, static_cast<uint32_t>(element_count(norm->shape)));
    }
  }
  metadata = std::move(renamed);
}

void apply_scales(std::vector<CheckpointTensor>& tensors) {
  std::unordered_map<std::string_view, const CheckpointTensor*> by_name;
  for (const CheckpointTensor& tensor : tensors) by_name[tensor.name] = &tensor;
  for (CheckpointTensor& tensor : tensors) {
    const auto found = by_name.find(gguf::scale_name(tensor.name));
    if (found == by_name.end()) continue;
    tensor.read = [read = std::move(tensor.read), scale = *found->second] {
      check(element_count(scale.shape) == 1, "tensor {} must have one element", scale.name);
      PackedMatrix matrix = read();
      matrix.multiplier = dequantize(scale.read())[0];
      check(std::isfinite(matrix.multiplier), "tensor {} is not finite", scale.name);
      return matrix;
    };
  }
}

Checkpoint open_gguf(const std::filesystem::path& path) {
  GgufFile file = read_gguf(path);
  for (const auto& [key, value] : file.metadata.entries()) {
    check(!key.starts_with("prism.hadamard."),
          "{} holds Hadamard-rotated weights ({}), which are not supported", path.string(), key);
  }
  Checkpoint checkpoint{std::move(file.metadata)};
  for (const StoredTensor& tensor : file.tensors) checkpoint.tensors.push_back(tensor.lazy());
  adopt_llm_keys(checkpoint);
  apply_scales(checkpoint.tensors);
  return checkpoint;
}

bool is_folder(const std::filesystem::path& path) {
  std::error_code unreadable;
  return std::filesystem::is_directory(path, unreadable);
}

}  // namespace

Checkpoint Checkpoint::open(const std::filesystem::path& path) {
  return is_folder(path) ? open_hf_folder(path, path) : open_gguf(path);
}

Metadata Checkpoint::open_metadata(const std::filesystem::path& path) {
  return is_folder(path) ? read_hf_metadata(path) : open_gguf(path).metadata;
}

const CheckpointTensor* Checkpoint::find(std::string_view name) const {
  const auto tensor = std::ranges::find(tensors, name, &CheckpointTensor::name);
  return tensor == tensors.end() ? nullptr : &*tensor;
}

}  // namespace packdot
