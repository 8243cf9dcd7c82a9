#include "core/cgroup.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace packdot {
namespace {

namespace fs = std::filesystem;

struct ControlGroup {
  fs::path folder;
  bool unified;
};

bool lists(const std::string& names, const std::string& controller) {
  return ("," + names + ",").find("," + controller + ",") != std::string::npos;
}

/// The process's group in the unified hierarchy, or in the one of version 1 with that controller.
fs::path own_group(const fs::path& root, bool unified, const std::string& controller) {
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (getline(file, id, ':') && getline(file, controllers, ':') && getline(file, group)) {
    if (unified ? controllers.empty() : lists(controllers, controller)) return group;
  }
  return {};
}

/// The process's groups, and those above them, whose limits all apply.
std::vector<ControlGroup> control_groups(const fs::path& root, const std::string& controller) {
  std::vector<ControlGroup> groups;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string mount; getline(mounts, mount);) {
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
    if (!unified && (type != "cgroup" || !lists(options, controller))) continue;

    const fs::path below = own_group(root, unified, controller).lexically_relative(top_group);
    if (below.empty() || *below.begin() == "..") continue;
    groups.push_back({root / fs::path(mount_point).relative_path(), unified});
    for (const fs::path& name : below) groups.push_back({groups.back().folder / name, unified});
  }
  return groups;
}

/// Infinite where the quota is "max", -1 or absent.
double quota_in(const ControlGroup& group) {
  double quota = 0;
  double period = 0;
  if (group.unified) {
    std::ifstream(group.folder / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(group.folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group.folder / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : HUGE_VAL;
}

double memory_left_in(const ControlGroup& group, double free_swap) {
  const auto left = [&](const char* limit_file, const char* usage_file) {
    double limit = 0;
    double usage = 0;
    if (!(std::ifstream(group.folder / limit_file) >> limit)) return HUGE_VAL;
    std::ifstream(group.folder / usage_file) >> usage;
    return limit - usage;
  };
  const double both =
      group.unified ? left("memory.max", "memory.current") +
                          std::min(free_swap, left("memory.swap.max", "memory.swap.current"))
                    : std::min(left("memory.limit_in_bytes", "memory.usage_in_bytes") + free_swap,
                               left("memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"));
  if (std::isinf(both)) return both;
  const auto statistic = [&](const std::string& name) {
    return named_number(group.folder / "memory.stat", group.unified ? name : "total_" + name)
        .value_or(0);
  };
  return both + statistic("active_file") + statistic("inactive_file") +
         statistic("slab_reclaimable");
}

}  // namespace

std::optional<double> cpu_quota(const fs::path& root) {
  double tightest = HUGE_VAL;
  for (const ControlGroup& group : control_groups(root, "cpu")) {
    tightest = std::min(tightest, quota_in(group));
  }
  return std::isfinite(tightest) ? std::optional(tightest) : std::nullopt;
}

std::optional<uint64_t> unused_memory(const fs::path& root) {
  const fs::path totals = root / "proc/meminfo";
  const double swap = named_number(totals, "SwapFree:").value_or(0);
  double tightest = named_number(totals, "MemAvailable:").value_or(HUGE_VAL) + swap;
  for (const ControlGroup& group : control_groups(root, "memory")) {
    tightest = std::min(tightest, memory_left_in(group, swap));
  }
  return tightest < 0x1p62 ? std::optional<uint64_t>(std::max(tightest, 0.0)) : std::nullopt;
}

std::optional<double> named_number(const fs::path& file, std::string_view name) {
  std::ifstream lines(file);
  for (std::string word; lines >> word;) {
    double number = 0;
    if (word == name && lines >> number)
      return lines >> word && word == "kB" ? 1024 * number : number;
  }
  return std::nullopt;
}

}  // namespace packdot
