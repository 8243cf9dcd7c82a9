#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace packdot::hub {

/// Whether a name from the server stays inside the folder that it is joined to.
bool stays_inside(const std::string& name);
/// The same, for one that names no folder either.
bool is_file_name(const std::string& name);

struct Revision {
  std::string commit;
  /// Those of its files that decide what a hub name means, cached or not. Absent if only another
  /// program has seen the hub's list.
  std::optional<std::set<std::string>> models;
};

/// One repository's folder in the cache, which is kept as huggingface_hub keeps it:
///
///     refs/main               a commit
///     blobs/ETAG              a file's contents
///     snapshots/COMMIT/FILE   a link to its blob
///
/// Besides, packdot.json is {"version": 1, "revisions": [{"commit": ..., "models": [...]}, ...]},
/// with the revisions that packdot has used, the newest first.
class Cache {
 public:
  explicit Cache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path snapshot(const std::string& commit) const {
    return folder_ / "snapshots" / commit;
  }
  std::set<std::string> files_in(const std::string& commit) const;

  /// What refs/main holds, or nothing.
  std::string main() const;
  void set_main(const std::string& commit) const;

  /// The snapshots of the main branch, the newest first.
  std::vector<Revision> revisions() const;
  /// Makes it the newest.
  void record(const Revision& revision) const;

 private:
  std::vector<Revision> recorded() const;

  std::filesystem::path folder_;
};

}  // namespace packdot::hub
