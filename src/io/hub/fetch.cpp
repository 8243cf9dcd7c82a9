#include "io/hub/fetch.h"

#include <array>

#include "core/check.h"
#include "io/adapter/files.h"
#include "io/embedding_keys.h"
#include "io/flux/parts.h"
#include "io/gguf_checkpoint.h"
#include "io/gguf_split.h"
#include "io/hf_extras.h"
#include "io/hf_folder.h"
#include "io/hf_tokenizer.h"
#include "io/hub/gguf_choice.h"
#include "io/tokenizer_keys.h"

namespace packdot::hub {

namespace fs = std::filesystem;

bool Fetcher::is_pipeline() const {
  const SafetensorsNames names(
      fmt::format("{}/{}", folder_of(ImagePart::Transformer), flux::kDiffusersStem));
  return type_.empty() && (repository_.has(flux::kPipelineIndex) || repository_.has(names.file) ||
                           repository_.has(names.index));
}

bool Fetcher::has_weights(const SafetensorsNames& names) const {
  return type_.empty() && repository_.has("config.json") &&
         (repository_.has(names.file) || repository_.has(names.index));
}

void Fetcher::fetch_if_listed(const std::string& file) {
  if (repository_.has(file)) repository_.fetch(file);
}

void Fetcher::fetch_tokenizer(const std::string& folder) {
  for (const char* name : kTokenizerFiles) fetch_if_listed(folder + name);
  const std::string templates = fmt::format("{}{}/", folder, kTemplateFolder);
  for (const std::string& file : repository_.files()) {
    if (file.starts_with(templates) && file.ends_with(".jinja")) repository_.fetch(file);
  }
}

void Fetcher::fetch_weights(const std::string& folder, const SafetensorsNames& names) {
  if (repository_.has(folder + names.file)) {
    repository_.fetch(folder + names.file);
    return;
  }
  for (const std::string& shard : safetensors_shards(repository_.fetch(folder + names.index))) {
    repository_.fetch(folder + shard);
  }
}

void Fetcher::fetch_adapter(const std::string& folder) {
  if (!peft::has_adapter([&](const char* file) { return repository_.has(folder + file); })) return;
  for (const char* file : {peft::kConfig, peft::kWeights}) {
    check(repository_.has(folder + file), "its adapter has no {}", file);
    repository_.fetch(folder + file);
  }
}

void Fetcher::fetch_settings() {
  read_hf_config(repository_.fetch("config.json").parent_path());
  fetch_tokenizer("");
}

void Fetcher::fetch_pipeline(std::span<const ImagePart> parts) {
  fetch_if_listed(flux::kPipelineIndex);
  fetch_if_listed(flux::kSchedulerConfig);
  flux::check_pipeline(repository_.snapshot());
  for (const ImagePart part : parts) {
    const std::string folder = fmt::format("{}/", folder_of(part));
    repository_.fetch(folder + "config.json");
    if (part == ImagePart::TextEncoder) {
      refuse_weight_changes([&](const char* file) { return repository_.has(folder + file); });
      fetch_adapter(folder);
      fetch_tokenizer(fmt::format("{}/", flux::kTokenizerFolder));
    }
    fetch_weights(folder, part == ImagePart::TextEncoder ? SafetensorsNames()
                                                         : SafetensorsNames(flux::kDiffusersStem));
  }
}

fs::path Fetcher::fetch_gguf() {
  const std::string file =
      choose_gguf(repository_.files(), repository_.revision().models.has_value(), type_);
  const auto check_header = [&](const fs::path& partial) {
    std::optional<GgufFile> header = peek_gguf(partial);
    if (header) request_.check_header(checkpoint_of(std::move(*header)));
    return header.has_value();
  };
  const StartCheck check_start = request_.check_header ? StartCheck(check_header) : StartCheck();
  const auto split = SplitName::parse(file);
  for (int64_t i = 0; split && i < split->count; ++i)
    repository_.fetch(split->part(i), check_start);
  fs::path path = repository_.fetch(file, check_start);

  const std::string folder = file.substr(0, file.rfind('/') + 1);
  if (repository_.has(folder + "tokenizer.json") &&
      !tokenizer_keys::has_tokenizer(read_gguf(path).metadata)) {
    fetch_tokenizer(folder);
  }
  return path;
}

fs::path Fetcher::model() {
  if (is_pipeline()) return image_parts(std::array{ImagePart::Transformer});
  const bool folder = has_weights(SafetensorsNames());
  if (folder ||
      (type_.empty() && !repository_.has("config.json") && repository_.has(peft::kWeights))) {
    refuse_weight_changes([&](const char* file) { return repository_.has(file); });
  }
  if (!folder) return fetch_gguf();
  fetch_if_listed(kModelOptFile);
  fetch_settings();
  fetch_if_listed(embedding_keys::kPoolingFile);
  try {
    if (request_.model_card) fetch_if_listed(kModelCard);
  } catch (const Error& error) {
    warn("the model's licence is unknown: {}", error.what());
  }
  fetch_adapter("");
  fetch_weights("", SafetensorsNames());
  return repository_.snapshot();
}

fs::path Fetcher::adapter() {
  if (!type_.empty() || !repository_.has(peft::kConfig)) return fetch_gguf();
  fetch_adapter("");
  return repository_.snapshot();
}

fs::path Fetcher::metadata() {
  if (!type_.empty() || !repository_.has("config.json") || !repository_.has("tokenizer.json"))
    return model();
  fetch_settings();
  return repository_.snapshot();
}

fs::path Fetcher::image_parts(std::span<const ImagePart> parts) {
  if (type_.ends_with(".safetensors")) return repository_.fetch(type_);
  const SafetensorsNames diffusers(flux::kDiffusersStem);
  if (is_pipeline()) {
    fetch_pipeline(parts);
  } else if (has_weights(diffusers)) {
    repository_.fetch("config.json");
    fetch_weights("", diffusers);
  } else {
    return model();
  }
  return repository_.snapshot();
}

}  // namespace packdot::hub
