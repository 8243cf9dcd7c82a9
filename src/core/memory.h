#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

namespace packdot {

inline constexpr size_t kAlignment = 256;

/// Uninitialised host memory, aligned to kAlignment. A large block asks for huge pages, and takes
/// up room only where it is touched.
std::shared_ptr<std::byte> reserve_host(size_t bytes);
/// The same, but refuses a large block if there is no room to fill it.
std::shared_ptr<std::byte> allocate_host(size_t bytes);
/// Refuses as allocate_host would, for a standard container that is about to take this much.
void check_allocation(size_t bytes);

/// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return {data_, size_}; }
  /// Takes the pages of `range` out of the resident set. Reading them again still works.
  void release(std::span<const std::byte> range) const;

 private:
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace packdot
