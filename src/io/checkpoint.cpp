#include "packdot/checkpoint.h"

#include <algorithm>

#include "core/check.h"
#include "io/gguf_checkpoint.h"
#include "io/hf_folder.h"
#include "io/hf_tokenizer.h"
#include "io/inputs.h"
#include "io/tensor_scales.h"
#include "io/tokenizer_choice.h"
#include "io/tokenizer_keys.h"

namespace packdot {
namespace {

namespace fs = std::filesystem;
namespace keys = tokenizer_keys;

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

bool is_folder(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_directory(path, unreadable);
}

Checkpoint open_gguf(const fs::path& path) {
  GgufFile file = read_gguf(path);
  return about(path.string(), [&] { return checkpoint_of(std::move(file)); });
}

/// 0 if the model does not say.
int64_t vocabulary_size(const Checkpoint& model) {
  if (const CheckpointTensor* table = model.find("token_embd.weight"))
    return row_count(table->shape);
  const std::string architecture = model.metadata.text("general.architecture").value_or("");
  return model.metadata.integer(architecture + ".vocab_size").value_or(0);
}

/// Nothing else ties the two together, and padding hides a tokenizer that is too small.
void check_fit(const Metadata& tokenizer, int64_t vocabulary) {
  const auto types = tokenizer.integers(keys::kTypes).value_or(std::vector<int64_t>());
  const int64_t unused = std::ranges::count(types, static_cast<int64_t>(keys::TokenType::Unused));
  check(unused <= std::max<int64_t>(vocabulary / 8, 1024),
        "it is another model's tokenizer: it has {} tokens, and this model {}", vocabulary - unused,
        vocabulary);
}

void replace_tokenizer(Checkpoint& model, const fs::path& path) {
  Metadata own;
  const fs::path json = is_folder(path) ? path / "tokenizer.json" : path;
  check(is_present(json), "cannot read the tokenizer {}: no such file", json.string());
  if (json.extension() == ".json") {
    const int64_t vocabulary = vocabulary_size(model);
    import_tokenizer(json, vocabulary, own);
    about(json.string(), [&] { check_fit(own, vocabulary); });
    std::vector<fs::path> files = {json};
    for (const char* name : kTokenizerFiles) files.push_back(json.parent_path() / name);
    model.inputs = hold_inputs(files, {model.inputs});
  } else {
    own = open_gguf(path).metadata;
    check(keys::has_tokenizer(own), "{} has no tokenizer", path.string());
    model.inputs = hold_inputs({path}, {model.inputs});
  }
  // The model's template serves if the tokenizer brings none.
  const bool has_template = own.find(keys::kChatTemplate) != nullptr;
  Metadata joined;
  for (const auto& [key, value] : model.metadata.entries()) {
    const bool replaced =
        key.starts_with(keys::kChatTemplate) ? has_template : key.starts_with(keys::kPrefix);
    if (!replaced) joined.set(key, value);
  }
  for (const auto& [key, value] : own.entries()) {
    if (key.starts_with(keys::kPrefix)) joined.set(key, value);
  }
  model.metadata = std::move(joined);
}

}  // namespace

Checkpoint with_tokenizer(Checkpoint model, const fs::path& path, const fs::path& tokenizer) {
  const fs::path beside = path.parent_path() / "tokenizer.json";
  if (!tokenizer.empty()) {
    replace_tokenizer(model, tokenizer);
  } else if (!is_folder(path) && !keys::has_tokenizer(model.metadata) &&
             vocabulary_size(model) > 0 && is_present(beside)) {
    try {
      replace_tokenizer(model, beside);
    } catch (const Error& error) {
      model.metadata.set(keys::kRefusal, std::string(error.what()));
    }
  }
  return model;
}

Checkpoint checkpoint_of(GgufFile file) {
  Checkpoint checkpoint{std::move(file.metadata)};
  for (const StoredTensor& tensor : file.tensors) checkpoint.tensors.push_back(tensor.lazy());
  // Only a language model reads these keys.
  const bool read = checkpoint.find("token_embd.weight") != nullptr;
  for (const auto& [key, value] : checkpoint.metadata.entries()) {
    check(key.find("prism.hadamard") == std::string::npos ||
              (read && key.starts_with("prism.hadamard.")),
          "Hadamard-rotated weights ({}) are not supported", key);
  }
  adopt_llm_keys(checkpoint);
  apply_tensor_scales(checkpoint);
  return checkpoint;
}

Checkpoint Checkpoint::open(const fs::path& path, const fs::path& tokenizer) {
  return with_tokenizer(is_folder(path) ? open_hf_folder(path, path) : open_gguf(path), path,
                        tokenizer);
}

Metadata Checkpoint::open_metadata(const fs::path& path, const fs::path& tokenizer) {
  return with_tokenizer(is_folder(path) ? Checkpoint{read_hf_metadata(path)} : open_gguf(path),
                        path, tokenizer)
      .metadata;
}

const CheckpointTensor* Checkpoint::find(std::string_view name) const {
  const auto tensor = std::ranges::find(tensors, name, &CheckpointTensor::name);
  return tensor == tensors.end() ? nullptr : &*tensor;
}

}  // namespace packdot
