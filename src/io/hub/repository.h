#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "io/hub/blob.h"
#include "io/hub/http.h"
#include "packdot/progress.h"

namespace packdot::hub {

/// The newest snapshot of a model's repository, kept in the cache as huggingface_hub keeps it:
///
///     models--OWNER--NAME/refs/main               the commit
///     models--OWNER--NAME/blobs/ETAG              a file's contents
///     models--OWNER--NAME/snapshots/COMMIT/FILE   a link to its blob
class Repository {
 public:
  /// `id` is OWNER/NAME. If the hub cannot list its files, they are those in the cache.
  Repository(const Settings& settings, const std::string& id, Progress progress);

  const std::set<std::string>& files() const { return files_; }
  bool has(const std::string& file) const { return files_.contains(file); }
  /// Why the hub is not in use, or empty if it is.
  const std::string& offline_reason() const { return offline_reason_; }

  /// The path of a file in the snapshot, downloaded if it was missing.
  std::filesystem::path fetch(const std::string& file);
  /// After a failure: turns to an older snapshot in the cache, if there is one and the hub refused
  /// a file of the newest, as it does for a gated model that it lists to anyone.
  bool fall_back();
  /// Makes this the snapshot that is used offline. Call it once all that a model needs is there.
  void keep() const;
  /// The commit of that snapshot, or empty if there is none.
  std::string cached_commit() const;

 private:
  void list_hub(bool cached);
  void use_cache(const std::string& reason);
  Blob describe(const std::string& file);
  bool has_snapshot() const { return !commit_.empty() && is_directory(snapshot()); }
  std::filesystem::path snapshot() const { return folder_ / "snapshots" / commit_; }

  std::string id_;
  Progress progress_;
  Settings settings_;
  Http http_;
  std::filesystem::path folder_;
  std::string commit_;
  std::set<std::string> files_;
  std::string offline_reason_;
  std::string refusal_;  ///< of a file
};

}  // namespace packdot::hub
