#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

namespace packdot {

/// A part of a file in memory, until the last copy of `owner` goes.
struct FileBytes {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;
};

/// A part of a file that takes no memory until it is read, so the file may be larger than the
/// address space of WebAssembly. Copies share the file.
class FileRange {
 public:
  FileRange() = default;
  /// The whole file. `held` lives for as long as any part of it is in use.
  explicit FileRange(const std::filesystem::path& path, std::shared_ptr<const void> held = {});

  uint64_t offset() const { return offset_; }
  uint64_t size() const { return size_; }

  /// Cut short where this range ends.
  FileRange slice(uint64_t offset, uint64_t size = UINT64_MAX) const;
  /// Mapped, or in a browser copied. Either way the memory is given back with the result, so that
  /// loading a model never holds both the file and the repacked weights.
  FileBytes read() const;

 private:
  struct File;
  std::shared_ptr<const File> file_;
  uint64_t offset_ = 0;
  uint64_t size_ = 0;
};

}  // namespace packdot
