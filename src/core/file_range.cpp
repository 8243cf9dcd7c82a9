#include "core/file_range.h"

#include <algorithm>
#include <cstdio>
#include <system_error>

#include "core/check.h"
#include "core/memory.h"

namespace packdot {

#ifdef __EMSCRIPTEN__

struct FileRange::File {
  File(std::filesystem::path path, std::shared_ptr<const void> held)
      : path(std::move(path)), held(std::move(held)) {}

  uint64_t size() const {
    std::error_code error;
    const uint64_t size = std::filesystem::file_size(path, error);
    check(!error, "cannot read {}: {}", path.string(), error.message());
    return size;
  }

  FileBytes read(uint64_t offset, uint64_t size) const {
    // The browser makes a copy of its own of each piece.
    constexpr uint64_t kPiece = 16 << 20;
    if (size > PTRDIFF_MAX) {
      throw OutOfMemory(
          fmt::format("out of memory: cannot hold {} bytes of {}", size, path.string()));
    }
    const std::shared_ptr<std::byte> copy = allocate_host(size);
    const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
    bool good = file && fseeko(file.get(), static_cast<off_t>(offset), SEEK_SET) == 0;
    for (uint64_t at = 0; good && at < size; at += kPiece) {
      good = std::fread(copy.get() + at, std::min(kPiece, size - at), 1, file.get()) == 1;
    }
    check(good, "cannot read {}", path.string());
    return {{copy.get(), static_cast<size_t>(size)}, copy};
  }

  std::filesystem::path path;
  std::shared_ptr<const void> held;
};

#else

struct FileRange::File : std::enable_shared_from_this<File> {
  File(const std::filesystem::path& path, std::shared_ptr<const void> held)
      : mapped(path), held(std::move(held)) {}

  uint64_t size() const { return mapped.bytes().size(); }

  FileBytes read(uint64_t offset, uint64_t size) const {
    const std::span<const std::byte> bytes = mapped.bytes().subspan(offset, size);
    const auto release = [file = shared_from_this(), bytes](const void*) {
      file->mapped.release(bytes);
    };
    return {bytes, {bytes.data(), release}};
  }

  MappedFile mapped;
  std::shared_ptr<const void> held;
};

#endif

FileRange::FileRange(const std::filesystem::path& path, std::shared_ptr<const void> held)
    : file_(std::make_shared<File>(path, std::move(held))), size_(file_->size()) {}

FileRange FileRange::slice(uint64_t offset, uint64_t size) const {
  offset = std::min(offset, size_);
  FileRange part = *this;
  part.offset_ += offset;
  part.size_ = std::min(size, size_ - offset);
  return part;
}

FileBytes FileRange::read() const { return size_ == 0 ? FileBytes() : file_->read(offset_, size_); }

}  // namespace packdot
