#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string>

#include "io/hub/blob.h"
#include "io/hub/cache.h"
#include "io/hub/http.h"
#include "packdot/progress.h"

namespace packdot::hub {

/// A model's repository at one revision: the hub's newest, or one from the cache.
class Repository {
 public:
  /// `id` is OWNER/NAME. It has no revision until one of the next two calls.
  Repository(const Settings& settings, const std::string& id, Progress progress);

  void use_hub();
  /// Nothing is downloaded from then on.
  void use_cached(const Revision& revision);

  const Cache& cache() const { return cache_; }
  /// With the models among its files.
  const Revision& revision() const { return revision_; }
  const std::set<std::string>& files() const { return files_; }
  bool has(const std::string& file) const { return files_.contains(file); }
  std::filesystem::path snapshot() const { return cache_.snapshot(revision_.commit); }

  /// The path of a file in the snapshot, downloaded if it was missing.
  std::filesystem::path fetch(const std::string& file, const StartCheck& check_start = {});

  /// Records the hub's revision, once all that a caller needs of it is there. refs/main, which
  /// other programs go by, turns to it only if that hides no weights from them.
  void keep() const;

 private:
  bool hides_weights_of(const std::string& commit) const;

  std::string id_;
  Progress progress_;
  Settings settings_;
  Http http_;
  Cache cache_;
  Revision revision_;
  std::set<std::string> files_;
  bool online_ = false;
};

}  // namespace packdot::hub
