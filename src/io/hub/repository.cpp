#include "io/hub/repository.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/check.h"
#include "core/names.h"
#include "io/input_file.h"
#include "io/json_file.h"

namespace packdot::hub {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostListingBytes = 16 << 20;
/// How long a silent hub may hold up a model that is in the cache.
constexpr int kCachedTimeoutSeconds = 5;

bool holds_weights(const std::string& file) {
  const std::string name = lower_case(file);
  return name.ends_with(".gguf") || name.ends_with(".safetensors");
}

bool decides_the_model(const std::string& file) {
  return holds_weights(file) || file.ends_with("index.json") || file == "config.json";
}

std::string text_at(const nlohmann::json& object, const char* key) {
  const auto field = object.find(key);
  return field != object.end() && field->is_string() ? field->get<std::string>() : "";
}

void link(const fs::path& blob, const fs::path& path) {
  fs::create_directories(path.parent_path());
  if (fs::is_symlink(path) && !fs::exists(path)) fs::remove(path);
  std::error_code error;
  fs::create_symlink(blob.lexically_relative(path.parent_path()), path, error);
  // On a file system without links the snapshot holds the file itself.
  if (error && !fs::exists(path)) fs::rename(blob, path);
}

}  // namespace

Repository::Repository(const Settings& settings, const std::string& id, Progress progress)
    : id_(id),
      progress_(std::move(progress)),
      settings_(settings),
      http_(settings),
      cache_(settings.cache / ("models--" + std::string(id).replace(id.find('/'), 1, "--"))) {}

fs::path Repository::fetch(const std::string& file, const StartCheck& check_start) {
  check(has(file), "the file {} is missing", file);
  check(stays_inside(file), "the file name {} leads out of the cache", file);
  fs::path path = snapshot() / file;
  if (fs::exists(path)) return path;
  check(online_, "the file {} is not in the cache", file);
  about("cannot download " + file, [&] {
    const Blob blob =
        describe_blob(http_, fmt::format("/{}/resolve/{}/{}", id_, revision_.commit, file));
    check(is_file_name(blob.etag), "its etag '{}' is not a usable name", blob.etag);
    const fs::path target = cache_.folder() / "blobs" / blob.etag;
    const fs::path lock =
        settings_.cache / ".locks" / cache_.folder().filename() / (blob.etag + ".lock");
    download_blob(http_, blob, target, lock, check_start, [&](uint64_t done) {
      if (progress_) progress_(file, done, blob.size);
    });
    link(target, path);
  });
  return path;
}

bool Repository::hides_weights_of(const std::string& commit) const {
  const std::set<std::string> old = cache_.files_in(commit);
  const std::set<std::string> now = cache_.files_in(revision_.commit);
  if (std::ranges::none_of(now, holds_weights)) return std::ranges::any_of(old, holds_weights);
  // A part of a pipeline may have been split into other shards since.
  const auto replaced = [&](const std::string& file) {
    const fs::path folder = fs::path(file).parent_path();
    if (has(file)) return now.contains(file);
    return std::ranges::any_of(now, [&](const std::string& other) {
      return holds_weights(other) && fs::path(other).parent_path() == folder;
    });
  };
  return !std::ranges::all_of(
      old, [&](const std::string& file) { return !holds_weights(file) || replaced(file); });
}

void Repository::keep() const {
  const std::string old = cache_.main();
  try {
    cache_.record(revision_);
    if (old.empty() || (old != revision_.commit && !hides_weights_of(old)))
      cache_.set_main(revision_.commit);
  } catch (const std::runtime_error& error) {
    // A cache that is read-only and has the revision serves as it is.
    if (old != revision_.commit) warn("{} may not open offline: {}", id_, error.what());
  }
}

void Repository::use_cached(const Revision& revision) {
  online_ = false;
  revision_ = revision;
  files_ = cache_.files_in(revision.commit);
  if (revision.models) files_.insert(revision.models->begin(), revision.models->end());
}

void Repository::use_hub() {
  check(!settings_.offline, "HF_HUB_OFFLINE is set");
  Settings impatient = settings_;
  impatient.timeout_seconds = std::min(impatient.timeout_seconds, kCachedTimeoutSeconds);
  std::string body;
  const auto request = [&](Http& http) {
    body.clear();
    http.get(fmt::format("/api/models/{}/revision/main", id_), 0,
             [&](uint64_t, std::string_view bytes) {
               body += bytes;
               check(body.size() <= kMostListingBytes, "the hub's list of files is too long");
             });
  };
  if (!cache_.main().empty()) {
    Http http(impatient);
    request(http);
    if (http.dropped_token()) http_.drop_token();
  } else {
    with_retries([&] { request(http_); });
  }

  const nlohmann::json listing = parse_json(body, "the hub's list of files");
  const std::string commit = text_at(listing, "sha");
  check(is_file_name(commit) && listing.contains("siblings"),
        "the hub's answer lacks a valid commit or a list of files");
  online_ = true;
  for (const nlohmann::json& entry : listing["siblings"])
    files_.insert(text_at(entry, "rfilename"));
  std::set<std::string> models = files_;
  std::erase_if(models, std::not_fn(decides_the_model));
  revision_ = {commit, std::move(models)};
}

}  // namespace packdot::hub
