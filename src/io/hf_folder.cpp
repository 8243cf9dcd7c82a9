#include "io/hf_folder.h"
#include "io/embedding_keys.h"

#include "core/check.h"
#include "io/adapter/files.h"
#include "io/hf_extras.h"
#include "io/hf_tensors.h"
#include "io/hf_tokenizer.h"
#include "io/inputs.h"
#include "io/json_file.h"
#include "io/tokenizer_keys.h"
#include "packdot/adapter.h"

namespace packdot {
namespace {

namespace fs = std::filesystem;

CheckpointTensor vector_tensor(const std::string& name, std::span<const float> values) {
  PackedMatrix matrix = quantize(values, 1, std::ssize(values), Format::F32);
  return {name, {matrix.cols}, "f32", matrix.nbytes(), [matrix] { return matrix; }};
}

/// A tokenizer that cannot be read must not stop the commands that need none.
Metadata metadata_of(const fs::path& folder, const fs::path& tokenizer_folder,
                     const HfConfig& config) {
  Metadata metadata = config.metadata;
  import_model_card(folder, config.source_name, metadata);
  metadata.set(tokenizer_keys::kModel, std::string("none"));
  try {
    import_generation_config(folder, metadata);
    Metadata whole = metadata;
    if (const fs::path path = tokenizer_folder / "tokenizer.json"; is_present(path)) {
      import_tokenizer(path, config.vocabulary, whole);
    }
    return whole;
  } catch (const Error& error) {
    metadata.set(tokenizer_keys::kRefusal, std::string(error.what()));
    return metadata;
  }
}

/// From the file of sentence-transformers. Any other kind than these two counts as the first
/// token's, which is refused when it is asked for.
void import_pooling(const fs::path& folder, Metadata& metadata) {
  using namespace embedding_keys;
  const fs::path path = folder / kPoolingFile;
  if (!is_present(path)) return;
  const nlohmann::json json = read_json_file(path);
  const auto is = [&](const char* flag, const char* mode) {
    return json.value(flag, nlohmann::json()) == true ||
           json.value("pooling_mode", nlohmann::json()) == mode;
  };
  const PoolingType type = is("pooling_mode_lasttoken", "lasttoken") ? kLast
                           : is("pooling_mode_mean_tokens", "mean")  ? kMean
                                                                     : kFirst;
  metadata.set(pooling_key(metadata), uint32_t{type});
}

}  // namespace

HfConfig read_hf_config(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  check(is_present(path),
        "{} has no config.json: give a Hugging Face model's folder, or a GGUF file itself",
        folder.string());
  nlohmann::json json = read_json_file(path);
  if (json.is_object() && json.value("quantization_config", nlohmann::json()).is_null() &&
      is_present(folder / kModelOptFile))
    json["quantization_config"] =
        read_json_file(folder / kModelOptFile).value("quantization", nlohmann::json());
  return about(path.string(), [&] {
    HfConfig config(std::move(json));
    quantization_of(config);
    return config;
  });
}

void refuse_weight_changes(const std::function<bool(const char*)>& has_file) {
  check(has_file("config.json") || !peft::has_adapter(has_file),
        "it is an adapter alone: give its base as the model, and this as --lora");
  for (const char* file : {"hadamard.json", "hadamard_packing.json"}) {
    check(!has_file(file),
          "Hadamard-rotated weights ({}) are not supported in a folder: use the model's GGUF file",
          file);
  }
}

Checkpoint open_hf_folder(const fs::path& folder, const fs::path& tokenizer_folder) {
  const auto has_file = [&](const char* file) { return is_present(folder / file); };
  about(folder.string(), [&] { refuse_weight_changes(has_file); });
  HfConfig config = read_hf_config(folder);
  const StoredTensors stored = read_safetensors_folder(folder, SafetensorsNames());
  if (!config.tied && is_bare_decoder(stored)) {
    config.tied = true;
    config.metadata.set(embedding_keys::kNoHead, true);
  }
  import_pooling(folder, config.metadata);
  auto tensors = about(folder.string(), [&] { return import_hf_tensors(config, stored); });
  if (!config.rope_freqs.empty()) {
    tensors.push_back(vector_tensor("rope_freqs.weight", config.rope_freqs));
  }
  Checkpoint model = {metadata_of(folder, tokenizer_folder, config), std::move(tensors),
                      hold_inputs({}, {hold_folder(folder), hold_folder(tokenizer_folder),
                                       hold_folder(tokenizer_folder / kTemplateFolder)})};
  if (peft::has_adapter(has_file)) model.adapters.push_back(read_adapter({folder}, model));
  return model;
}

Metadata read_hf_metadata(const fs::path& folder) {
  return metadata_of(folder, folder, read_hf_config(folder));
}

}  // namespace packdot
