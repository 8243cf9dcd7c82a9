#include "io/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <random>
#include <system_error>

#include "core/check.h"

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
  return fs::exists(status) ? fs::canonical(path) : path;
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

OutputFile::OutputFile(const fs::path& path) : path_(destination(path)) {
  const fs::path folder = path_.has_parent_path() ? path_.parent_path() : ".";
  temporary_ = folder / fmt::format(".packdot-{:08x}.tmp", std::random_device()());
  // Naming the file later needs /proc.
  if (access("/proc/self/fd", X_OK) == 0) {
    descriptor_ = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  }
  if (descriptor_ < 0) {
    descriptor_ = open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    check_written(descriptor_ >= 0, path_);
    named_ = true;
  }
  replace_temporary(nullptr, temporary_.c_str());
}

OutputFile::~OutputFile() {
  close(descriptor_);
  if (named_) unlink(temporary_.c_str());
  replace_temporary(temporary_.c_str(), nullptr);
}

void OutputFile::write(std::span<const std::byte> bytes) { write_fully(descriptor_, bytes, path_); }

void OutputFile::commit() {
  check_written(fsync(descriptor_) == 0, path_);
  if (!named_) {
    const std::string self = fmt::format("/proc/self/fd/{}", descriptor_);
    check_written(
        linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) == 0,
        path_);
    named_ = true;
  }
  check_written(rename(temporary_.c_str(), path_.c_str()) == 0, path_);
  named_ = false;
}

void OutputFile::abandon_all() {
  for (const auto& slot : temporaries) {
    if (const char* path = slot.load()) unlink(path);
  }
}

}  // namespace packdot
