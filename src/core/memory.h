#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

#include "packdot/host.h"

namespace packdot {

inline constexpr size_t kAlignment = 256;

/// As allocate_host, but a large block takes up room only where it is touched, and so is not
/// refused for want of it.
std::shared_ptr<std::byte> reserve_host(size_t bytes);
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
