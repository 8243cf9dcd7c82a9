#include "io/hub/repository.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/check.h"
#include "io/input_file.h"
#include "io/json_file.h"
#include "io/output_file.h"

namespace packdot::hub {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostListingBytes = 16 << 20;
/// How long a silent hub may hold up a model that is in the cache.
constexpr int kCachedTimeoutSeconds = 5;

/// Whether a name from the server stays inside the folder that it is joined to.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::none_of(path.begin(), path.end(), [](const fs::path& step) {
           return step.empty() || step == "." || step == "..";
         });
}

bool is_file_name(const std::string& name) {
  return stays_inside(name) && name.find('/') == std::string::npos;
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
      folder_(settings.cache / ("models--" + std::string(id).replace(id.find('/'), 1, "--"))),
      commit_(cached_commit()) {
  const bool cached = has_snapshot();
  try {
    check(!settings.offline, "HF_HUB_OFFLINE is set");
    list_hub(cached);
  } catch (const Error& error) {
    check(cached, "not a local path, not in the cache, and not to be had from the hub: {}",
          error.what());
    use_cache(error.what());
  }
}

bool Repository::fall_back() {
  const std::string newest = std::exchange(commit_, cached_commit());
  if (refusal_.empty() || commit_ == newest || !has_snapshot()) return false;
  use_cache(refusal_);
  return true;
}

fs::path Repository::fetch(const std::string& file) {
  check(has(file), "the file {} is missing", file);
  check(stays_inside(file), "the file name {} leads out of the cache", file);
  fs::path path = snapshot() / file;
  if (fs::exists(path)) return path;
  about("cannot download " + file, [&] {
    const Blob blob = describe(file);
    check(is_file_name(blob.etag), "its etag '{}' is not a usable name", blob.etag);
    const fs::path target = folder_ / "blobs" / blob.etag;
    const fs::path lock = settings_.cache / ".locks" / folder_.filename() / (blob.etag + ".lock");
    download_blob(http_, blob, target, lock, [&](uint64_t done) {
      if (progress_) progress_(file, done, blob.size);
    });
    link(target, path);
  });
  return path;
}

void Repository::keep() const {
  if (cached_commit() == commit_) return;
  fs::create_directories(folder_ / "refs");
  OutputFile ref(folder_ / "refs/main");
  ref.write(std::as_bytes(std::span(commit_)));
  ref.commit();
}

void Repository::list_hub(bool cached) {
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
  if (cached) {
    Http http(impatient);
    request(http);
  } else {
    with_retries([&] { request(http_); });
  }

  const nlohmann::json listing = parse_json(body, "the hub's list of files");
  const std::string commit = text_at(listing, "sha");
  check(is_file_name(commit) && listing.contains("siblings"),
        "the hub's answer lacks a valid commit or a list of files");
  commit_ = commit;
  for (const nlohmann::json& entry : listing["siblings"])
    files_.insert(text_at(entry, "rfilename"));
}

Blob Repository::describe(const std::string& file) {
  try {
    return describe_blob(http_, fmt::format("/{}/resolve/{}/{}", id_, commit_, file));
  } catch (const Error& error) {
    refusal_ = error.what();
    throw;
  }
}

void Repository::use_cache(const std::string& reason) {
  offline_reason_ = reason;
  files_.clear();
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot())) {
    if (fs::is_regular_file(entry.path()))
      files_.insert(entry.path().lexically_relative(snapshot()));
  }
}

std::string Repository::cached_commit() const {
  std::string commit;
  std::ifstream(folder_ / "refs/main") >> commit;
  return is_file_name(commit) ? commit : "";
}

}  // namespace packdot::hub
