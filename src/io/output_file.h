#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

namespace packdot {

/// Unless a system call on the file `succeeded`, fails with the reason in errno.
void check_written(bool succeeded, const std::filesystem::path& path);
void write_fully(int descriptor, std::span<const std::byte> bytes,
                 const std::filesystem::path& path);

/// A file that is written whole or not at all: until `commit`, the path keeps what it had.
///
/// The bytes go to a file with no name, so that even a killed process leaves nothing behind. Where
/// the file system cannot do that, they go to a temporary neighbour.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::span<const std::byte> bytes);
  void commit();

  /// Removes the temporary neighbours of this process. For a signal handler that then ends it.
  static void abandon_all();

 private:
  std::filesystem::path path_;
  std::string temporary_;
  int descriptor_ = -1;
  bool named_ = false;
};

}  // namespace packdot
