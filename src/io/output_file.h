#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

namespace packdot {

/// Unless a system call on the file `succeeded`, fails with the reason in errno.
void check_written(bool succeeded, const std::filesystem::path& path);
void write_fully(int descriptor, std::span<const std::byte> bytes,
                 const std::filesystem::path& path);
/// As open(2), or -1. The descriptor is never that of a closed standard stream, through which
/// whatever the program prints would land in the file.
int open_for_writing(const std::filesystem::path& path, int flags);

/// A file that is written whole or not at all: until `commit`, the path keeps what it had. A file
/// that it replaces passes on its mode. It refuses to replace an input or a file in the hub's
/// cache, and to share its name with another OutputFile.
///
/// The bytes go to a file with no name, so that even a killed process leaves nothing behind. Where
/// the system cannot do that, they go to a temporary neighbour.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::span<const std::byte> bytes);
  void commit();

 private:
  std::filesystem::path path_;
  std::shared_ptr<const void> claim_;  ///< on the name
  std::string temporary_;
  int descriptor_ = -1;
  bool named_ = false;
};

}  // namespace packdot
