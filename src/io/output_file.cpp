#include "io/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <deque>
#include <random>
#include <set>
#include <system_error>
#include <tuple>

#include "core/check.h"
#include "core/fork.h"
#include "core/os.h"
#include "io/inputs.h"

namespace packdot {
namespace {

namespace fs = std::filesystem;

/// Fixed and free of locks, because a signal handler reads it.
std::array<std::atomic<const char*>, 16> temporaries;

void replace_temporary(const char* old_path, const char* new_path) {
  for (auto& slot : temporaries) {
    const char* expected = old_path;
    if (slot.compare_exchange_strong(expected, new_path)) return;
  }
}

/// The file that a write to `path` would reach, through symbolic links.
fs::path destination(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  // The final rename would replace a device or a pipe instead of writing to it.
  check(!fs::exists(status) || fs::is_regular_file(status), "cannot write {}: not a regular file",
        path.string());
  check(path.has_filename(), "cannot write '{}': not a file name", path.string());
  if (!fs::exists(status)) return path;
  check(!is_input(path), "will not overwrite {}, which is the input", path.string());
  fs::path real = fs::canonical(path);
  // A blob is named by its hash, and every snapshot that links to it would change.
  const fs::path folder = real.parent_path();
  check(folder.filename() != "blobs" ||
            !folder.parent_path().filename().string().starts_with("models--"),
        "will not overwrite {}, which is in the hub's cache", path.string());
  return real;
}

/// Refuses a name that is claimed already, however it is spelled.
std::shared_ptr<const void> claim_name(const fs::path& path) {
  static auto& claimed = *new std::set<fs::path>;
  std::error_code reported_on_opening;
  const fs::path name = fs::weakly_canonical(fs::absolute(path), reported_on_opening);
  if (name.empty()) return nullptr;
  std::unique_lock lock(registry_mutex());
  const auto [entry, added] = claimed.insert(name);
  lock.unlock();
  check(added, "cannot write {} twice: give each output a name of its own", path.string());
  return {&*entry, [place = entry](const void*) {
            const std::scoped_lock releasing(registry_mutex());
            claimed.erase(place);
          }};
}

}  // namespace

void check_written(bool succeeded, const fs::path& path) {
  if (succeeded) return;
  const std::string reason = std::generic_category().message(errno);
  fail("cannot write {}: {}", path.string(), reason);
}

void write_fully(int descriptor, std::span<const std::byte> bytes, const fs::path& path) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    check_written(written >= 0 || errno == EINTR, path);
    if (written > 0) bytes = bytes.subspan(written);
  }
}

int open_for_writing(const fs::path& path, int flags) {
  const int first = open(path.c_str(), flags | O_WRONLY | O_CLOEXEC, 0666);
  if (first < 0 || first > STDERR_FILENO) return first;
  const int moved = fcntl(first, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  close(first);
  return moved;
}

OutputFile::OutputFile(const fs::path& path) : path_(destination(path)), claim_(claim_name(path_)) {
  const fs::path folder = path_.has_parent_path() ? path_.parent_path() : ".";
  temporary_ = folder / fmt::format(".packdot-{:08x}.tmp", std::random_device()());
  if (const std::optional<int> flag = os::unnamed_file_flag())
    descriptor_ = open_for_writing(folder, *flag);
  if (descriptor_ < 0) {
    descriptor_ = open_for_writing(temporary_, O_CREAT | O_EXCL);
    check_written(descriptor_ >= 0, path_);
    named_ = true;
  }
  replace_temporary(nullptr, temporary_.c_str());
  // Either may be refused, to a user who is not root or by a file system without owners.
  if (struct stat old{}; stat(path_.c_str(), &old) == 0) {
    if (fchown(descriptor_, old.st_uid, old.st_gid) != 0) {
      std::ignore = fchown(descriptor_, static_cast<uid_t>(-1), old.st_gid);
    }
    fchmod(descriptor_, old.st_mode & 0777);
  }
}

OutputFile::~OutputFile() {
  close(descriptor_);
  if (named_) unlink(temporary_.c_str());
  replace_temporary(temporary_.c_str(), nullptr);
}

void OutputFile::write(std::span<const std::byte> bytes) { write_fully(descriptor_, bytes, path_); }

void OutputFile::commit() {
  check_written(os::flush_to_disk(descriptor_), path_);
  if (!named_) {
    check_written(os::name_file(descriptor_, temporary_), path_);
    named_ = true;
  }
  check_written(rename(temporary_.c_str(), path_.c_str()) == 0, path_);
  named_ = false;
}

void check_outputs(const std::vector<fs::path>& outputs) {
  std::deque<OutputFile> trials;
  for (const fs::path& output : outputs) {
    if (!output.empty()) trials.emplace_back(output);
  }
}

void abandon_outputs() {
  for (const auto& slot : temporaries) {
    if (const char* path = slot.load()) unlink(path);
  }
}

}  // namespace packdot
