#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "io/hub/http.h"

namespace packdot::hub {

/// A file's contents, as the hub describes them.
struct Blob {
  std::string url_path;
  std::string etag;  ///< its SHA-256 or its Git object id, and its name in the cache
  uint64_t size = 0;
};

Blob describe_blob(Http& http, const std::string& url_path);

/// Sees a file as it grows, until it returns true. It throws to refuse the file.
using StartCheck = std::function<bool(const std::filesystem::path& partial)>;

/// Makes `target` hold the blob, checked against its size and hash. An interrupted download stays
/// beside it and is resumed. Whoever holds the file `lock` is waited for.
void download_blob(Http& http, const Blob& blob, const std::filesystem::path& target,
                   const std::filesystem::path& lock, const StartCheck& check_start,
                   const std::function<void(uint64_t)>& progress);

}  // namespace packdot::hub
