#include "io/hub/cache.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "io/output_file.h"

namespace packdot::hub {
namespace {

namespace fs = std::filesystem;

constexpr const char* kRecord = "packdot.json";
constexpr int kRecordVersion = 1;

std::string commit_in(const fs::path& ref) {
  std::string commit;
  std::ifstream(ref) >> commit;
  return is_file_name(commit) ? commit : "";
}

void write_text(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  OutputFile file(path);
  file.write(std::as_bytes(std::span(text)));
  file.commit();
}

bool lists(const std::vector<Revision>& revisions, const std::string& commit) {
  return std::ranges::count(revisions, commit, &Revision::commit) > 0;
}

}  // namespace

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

std::set<std::string> Cache::files_in(const std::string& commit) const {
  std::set<std::string> files;
  std::error_code absent;
  for (const fs::path& path : fs::recursive_directory_iterator(snapshot(commit), absent)) {
    if (fs::is_regular_file(path)) files.insert(path.lexically_relative(snapshot(commit)));
  }
  return files;
}

std::string Cache::main() const { return commit_in(folder_ / "refs/main"); }

void Cache::set_main(const std::string& commit) const { write_text(folder_ / "refs/main", commit); }

/// A record that is damaged, or of a later version, counts as none.
std::vector<Revision> Cache::recorded() const {
  std::vector<Revision> revisions;
  try {
    const nlohmann::json record = nlohmann::json::parse(std::ifstream(folder_ / kRecord));
    if (record.at("version") != kRecordVersion) return {};
    for (const nlohmann::json& entry : record.at("revisions")) {
      Revision& revision = revisions.emplace_back(Revision{entry.at("commit")});
      if (entry.contains("models")) revision.models = entry["models"].get<std::set<std::string>>();
    }
  } catch (const nlohmann::json::exception&) {
    return {};
  }
  return revisions;
}

std::vector<Revision> Cache::revisions() const {
  std::vector<Revision> revisions = recorded();
  // Another program has turned the branch since.
  if (const std::string newest = main(); !lists(revisions, newest))
    revisions.insert(revisions.begin(), {newest});

  // What is left was once the main branch too, unless another ref names it.
  std::error_code absent;
  std::set<std::string> named;
  for (const fs::path& ref : fs::recursive_directory_iterator(folder_ / "refs", absent)) {
    if (fs::is_regular_file(ref)) named.insert(commit_in(ref));
  }
  std::vector<fs::path> others(fs::directory_iterator(folder_ / "snapshots", absent), {});
  std::ranges::sort(others, std::greater(),
                    [&](const fs::path& path) { return fs::last_write_time(path, absent); });
  for (const fs::path& path : others) {
    const std::string commit = path.filename();
    if (!named.contains(commit) && !lists(revisions, commit)) revisions.push_back({commit});
  }
  std::erase_if(revisions, [&](const Revision& revision) {
    return !is_file_name(revision.commit) || !fs::is_directory(snapshot(revision.commit), absent);
  });
  return revisions;
}

void Cache::record(const Revision& revision) const {
  std::vector<Revision> all = revisions();
  if (!all.empty() && all[0].commit == revision.commit && all[0].models == revision.models) return;
  std::erase_if(all, [&](const Revision& other) { return other.commit == revision.commit; });
  all.insert(all.begin(), revision);
  nlohmann::json entries = nlohmann::json::array();
  for (const auto& [commit, models] : all) {
    nlohmann::json& entry = entries.emplace_back(nlohmann::json{{"commit", commit}});
    if (models) entry["models"] = *models;
  }
  const nlohmann::json record = {{"version", kRecordVersion}, {"revisions", entries}};
  write_text(folder_ / kRecord,
             record.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

}  // namespace packdot::hub
