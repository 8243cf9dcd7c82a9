#include "io/inputs.h"

#include <algorithm>
#include <set>

#include "core/fork.h"

namespace packdot {
namespace {

namespace fs = std::filesystem;

struct HeldFiles {
  HeldFiles(std::vector<fs::path> files, std::vector<InputHold> others)
      : files(std::move(files)), others(std::move(others)) {
    const std::scoped_lock lock(registry_mutex());
    all().insert(this);
  }
  HeldFiles(const HeldFiles&) = delete;
  HeldFiles& operator=(const HeldFiles&) = delete;
  ~HeldFiles() {
    const std::scoped_lock lock(registry_mutex());
    all().erase(this);
  }

  /// Never destroyed, since a static checkpoint may go last.
  static std::set<const HeldFiles*>& all() {
    static auto& registry = *new std::set<const HeldFiles*>;
    return registry;
  }

  std::vector<fs::path> files;
  std::vector<InputHold> others;
};

}  // namespace

InputHold hold_inputs(const std::vector<fs::path>& files, std::vector<InputHold> others) {
  std::vector<fs::path> resolved;
  for (const fs::path& file : files) {
    std::error_code absent;
    fs::path real = fs::canonical(file, absent);
    if (!absent) resolved.push_back(std::move(real));
  }
  return std::make_shared<const HeldFiles>(std::move(resolved), std::move(others));
}

InputHold hold_folder(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code unreadable;
  for (const fs::path& entry : fs::directory_iterator(folder, unreadable)) {
    const fs::path ending = entry.extension();
    if (ending != ".gguf" && ending != ".png" && ending != ".npy") files.push_back(entry);
  }
  return hold_inputs(files);
}

bool is_input(const fs::path& file) {
  const auto is_file = [&](const fs::path& other) {
    std::error_code absent;
    return fs::equivalent(file, other, absent);
  };
  const std::scoped_lock lock(registry_mutex());
  return std::ranges::any_of(HeldFiles::all(), [&](const HeldFiles* held) {
    return std::ranges::any_of(held->files, is_file);
  });
}

}  // namespace packdot
