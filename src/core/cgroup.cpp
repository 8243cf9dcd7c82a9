#include "core/cgroup.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <sstream>
#include <string>

namespace packdot {
namespace {

namespace fs = std::filesystem;

bool lists_cpu(const std::string& names) {
  return ("," + names + ",").find(",cpu,") != std::string::npos;
}

/// The process's group in the unified hierarchy, or in the one of version 1 that limits time.
fs::path own_group(const fs::path& root, bool unified) {
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (getline(file, id, ':') && getline(file, controllers, ':') && getline(file, group)) {
    if (unified ? controllers.empty() : lists_cpu(controllers)) return group;
  }
  return {};
}

/// Infinite where the quota is "max", -1 or absent.
double quota_in(const fs::path& folder, bool unified) {
  double quota = 0;
  double period = 0;
  if (unified) {
    std::ifstream(folder / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : HUGE_VAL;
}

/// The tightest quota that a line of /proc/self/mountinfo leads to.
double quota_under(const fs::path& root, const std::string& mount) {
  std::istringstream fields(mount);
  std::string skipped;
  std::string top_group;  // a container may see only its own part of the hierarchy
  std::string mount_point;
  std::string type;
  std::string options;
  fields >> skipped >> skipped >> skipped >> top_group >> mount_point;
  while (fields && skipped != "-") fields >> skipped;
  fields >> type >> skipped >> options;
  const bool unified = type == "cgroup2";
  if (!unified && (type != "cgroup" || !lists_cpu(options))) return HUGE_VAL;

  const fs::path below = own_group(root, unified).lexically_relative(top_group);
  if (below.empty() || *below.begin() == "..") return HUGE_VAL;
  fs::path folder = root / fs::path(mount_point).relative_path();
  double tightest = quota_in(folder, unified);
  for (const fs::path& name : below) {
    folder /= name;
    tightest = std::min(tightest, quota_in(folder, unified));
  }
  return tightest;
}

}  // namespace

std::optional<double> cpu_quota(const fs::path& root) {
  double tightest = HUGE_VAL;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string mount; getline(mounts, mount);) {
    tightest = std::min(tightest, quota_under(root, mount));
  }
  return std::isfinite(tightest) ? std::optional(tightest) : std::nullopt;
}

}  // namespace packdot
