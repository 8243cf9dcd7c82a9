#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

#include "core/check.h"
#include "core/names.h"
#include "io/flux/parts.h"
#include "io/gguf_split.h"
#include "io/hf_config.h"
#include "io/hub/repository.h"
#include "io/input_file.h"
#include "io/safetensors.h"
#include "packdot/hub.h"

namespace packdot {
namespace {

namespace fs = std::filesystem;
using hub::Repository;

constexpr std::array kTokenizerFiles = {"generation_config.json", "tokenizer.json",
                                        "tokenizer_config.json",  "special_tokens_map.json",
                                        "chat_template.jinja",    "chat_template.json"};

bool is_hub_word(std::string_view word) {
  return !word.empty() && word.size() <= 96 && word[0] != '.' && word[0] != '-' &&
         word.find("--") == word.npos && word.find("..") == word.npos &&
         lower_case(word).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789._-") == word.npos;
}

bool is_hub_id(std::string_view id) {
  const size_t slash = id.find('/');
  return slash != id.npos && is_hub_word(id.substr(0, slash)) && is_hub_word(id.substr(slash + 1));
}

/// The GGUF files that are models: not later parts, and not the projectors of vision models.
std::vector<std::string> gguf_models(const Repository& repository) {
  std::vector<std::string> models;
  for (const std::string& file : repository.files()) {
    const auto split = SplitName::parse(file);
    const std::string name = lower_case(file);
    if (name.ends_with(".gguf") && name.find("mmproj") == name.npos &&
        (!split || split->index == 0)) {
      models.push_back(file);
    }
  }
  return models;
}

/// Whether `type` is a whole word in the file's name: Q6_K is not in m-Q6_K_L, nor F16 in m-BF16.
bool has_type(std::string_view file, std::string_view type) {
  const std::string name = fmt::format("/{}/", lower_case(file));
  const std::string word = lower_case(type);
  for (size_t at = name.find(word, 1); at != name.npos; at = name.find(word, at + 1)) {
    const auto one_of = [](std::string_view marks, char c) { return marks.find(c) != marks.npos; };
    if (one_of("/.-_", name[at - 1]) && one_of("/.-", name[at + word.size()])) return true;
  }
  return false;
}

std::string choose_gguf(const std::vector<std::string>& models, std::string_view type) {
  if (std::ranges::count(models, type) > 0) return std::string(type);
  if (type.empty() && models.size() == 1) return models[0];
  const std::string_view wanted = type.empty() ? "Q4_K_M" : type;
  std::vector<std::string> matches = models;
  std::erase_if(matches, [&](const std::string& file) { return !has_type(file, wanted); });
  check(matches.size() == 1, "{} GGUF file has {} in its name; after the colon, name one of {}",
        matches.empty() ? "no" : "more than one", wanted,
        fmt::join(matches.empty() ? models : matches, ", "));
  return matches[0];
}

fs::path fetch_gguf(Repository& repository, std::string_view type) {
  const std::vector<std::string> models = gguf_models(repository);
  check(!models.empty(), "there is no GGUF file, {}",
        type.empty() ? "nor safetensors weights with a config.json"
                     : "so leave out the colon and the type, and quantise with --type");
  const std::string file = choose_gguf(models, type);
  if (const auto split = SplitName::parse(file)) {
    for (int64_t i = 0; i < split->count; ++i) repository.fetch(split->part(i));
  }
  return repository.fetch(file);
}

fs::path fetch_settings(Repository& repository) {
  fs::path folder = repository.fetch("config.json").parent_path();
  // An unsupported model is refused before its weights are downloaded.
  read_hf_config(folder);
  for (const char* file : kTokenizerFiles) {
    if (repository.has(file)) repository.fetch(file);
  }
  return folder;
}

bool has_weights(const Repository& repository, const SafetensorsNames& names) {
  return repository.has("config.json") &&
         (repository.has(names.file) || repository.has(names.index));
}

/// `folder` is empty or ends in a slash.
void fetch_weights(Repository& repository, const std::string& folder,
                   const SafetensorsNames& names) {
  if (repository.has(folder + names.file)) {
    repository.fetch(folder + names.file);
    return;
  }
  for (const std::string& shard : safetensors_shards(repository.fetch(folder + names.index))) {
    repository.fetch(folder + shard);
  }
}

fs::path fetch_folder(Repository& repository) {
  fs::path folder = fetch_settings(repository);
  fetch_weights(repository, "", SafetensorsNames());
  return folder;
}

fs::path fetch_from_pipeline(Repository& repository, ImagePart part) {
  fs::path root = repository.fetch(flux::kPipelineIndex).parent_path();
  // An unsupported model is refused before its weights are downloaded.
  flux::check_pipeline(root);
  const std::string folder = fmt::format("{}/", flux::folder_of(part));
  repository.fetch(folder + "config.json");
  if (part != ImagePart::TextEncoder) {
    fetch_weights(repository, folder, SafetensorsNames(flux::kDiffusersStem));
    return root;
  }
  for (const char* name : kTokenizerFiles) {
    const std::string file = fmt::format("{}/{}", flux::kTokenizerFolder, name);
    if (repository.has(file)) repository.fetch(file);
  }
  fetch_weights(repository, folder, SafetensorsNames());
  return root;
}

fs::path fetch_model(Repository& repository, std::string_view type);

fs::path fetch_part(Repository& repository, std::string_view type, ImagePart part) {
  const SafetensorsNames diffusers(flux::kDiffusersStem);
  fs::path path;
  if (type.ends_with(".safetensors")) {
    path = repository.fetch(std::string(type));
  } else if (type.empty() && repository.has(flux::kPipelineIndex)) {
    path = fetch_from_pipeline(repository, part);
  } else if (type.empty() && has_weights(repository, diffusers)) {
    path = repository.fetch("config.json").parent_path();
    fetch_weights(repository, "", diffusers);
  } else {
    return fetch_model(repository, type);
  }
  repository.keep();
  return path;
}

fs::path fetch_model(Repository& repository, std::string_view type) {
  if (type.empty() && repository.has(flux::kPipelineIndex)) {
    return fetch_part(repository, type, ImagePart::Transformer);
  }
  const bool folder = type.empty() && has_weights(repository, SafetensorsNames());
  fs::path path = folder ? fetch_folder(repository) : fetch_gguf(repository, type);
  repository.keep();
  return path;
}

fs::path fetch_metadata(Repository& repository, std::string_view type) {
  if (!type.empty() || !repository.has("config.json") || !repository.has("tokenizer.json")) {
    return fetch_model(repository, type);
  }
  fs::path folder = fetch_settings(repository);
  // Offline, an older snapshot with its weights is worth more than this one.
  if (repository.cached_commit().empty()) repository.keep();
  return folder;
}

fs::path locate(std::string_view name, const Progress& progress,
                const std::function<fs::path(Repository&, std::string_view type)>& fetch) {
  std::error_code error;
  const fs::file_status status = fs::symlink_status(name, error);
  if (exists(status)) return name;
  check(status_known(status), "cannot read {}: {}", name, error.message());

  const size_t colon = name.find(':');
  const std::string id(name.substr(0, colon));
  const std::string_view type = colon == name.npos ? "" : name.substr(colon + 1);
  const bool file_name =
      colon == name.npos && (id.ends_with(".gguf") || id.ends_with(".safetensors"));
  check(!file_name, "cannot read {}: no such file", name);
  check(is_hub_id(id), "cannot read {}: no such file or folder, and a hub name is OWNER/NAME",
        name);

  try {
    Repository repository = about(id, [&] { return Repository(hub::Settings(), id, progress); });
    const auto attempt = [&] {
      const std::string& reason = repository.offline_reason();
      return about(reason.empty() ? id : fmt::format("{} (from the cache alone: {})", id, reason),
                   [&] { return fetch(repository, type); });
    };
    try {
      return attempt();
    } catch (const Error&) {
      if (!repository.fall_back()) throw;
    }
    return attempt();
  } catch (const fs::filesystem_error& failure) {
    fail("cannot use {}: {}", failure.path1().string(), failure.code().message());
  }
}

}  // namespace

fs::path locate_model(std::string_view name, const Progress& progress) {
  return locate(name, progress, fetch_model);
}

fs::path locate_image_part(std::string_view name, ImagePart part, const Progress& progress) {
  return locate(name, progress, [&](Repository& repository, std::string_view type) {
    return fetch_part(repository, type, part);
  });
}

fs::path locate_metadata(std::string_view name, const Progress& progress) {
  return locate(name, progress, fetch_metadata);
}

}  // namespace packdot
