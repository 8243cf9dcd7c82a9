#include "core/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "core/check.h"
#include "core/memory_budget.h"
#include "core/os.h"
#include "core/sizes.h"

namespace packdot {
namespace {

struct Descriptor {
  int value;
  ~Descriptor() {
    if (value >= 0) close(value);
  }
};

}  // namespace

std::shared_ptr<std::byte> reserve_host(size_t bytes) {
  const size_t huge_page = os::huge_page_bytes();
  const bool huge = huge_page > 0 && bytes >= huge_page;
  void* memory = nullptr;
  if (posix_memalign(&memory, huge ? huge_page : kAlignment, std::max<size_t>(bytes, 1)) != 0) {
    throw OutOfMemory(shortage(bytes, "the host", free_host_memory()));
  }
  // Only whole huge pages are advised, so that the tail does not grow to one.
  if (huge) os::advise_huge_pages(memory, bytes / huge_page * huge_page);
  return {static_cast<std::byte*>(memory), [](std::byte* block) { std::free(block); }};
}

std::shared_ptr<std::byte> allocate_host(size_t bytes) {
  std::shared_ptr<std::byte> block = reserve_host(bytes);
  if (bytes < kLeastChecked) return block;
  claim_block({block.get(), bytes});
  return {block.get(), [block](const std::byte* start) { forget_block(start); }};
}

void check_allocation(size_t bytes) {
  const std::optional<uint64_t> free = bytes < kLeastChecked ? std::nullopt : free_host_memory();
  if (free && bytes > *free) throw OutOfMemory(shortage(bytes, "the host", free));
}

MappedFile::MappedFile(const std::filesystem::path& path) {
  const auto refuse = [&] {
    const int code = errno;
    std::error_code unreadable;
    check(code != ENOENT || !is_symlink(path, unreadable),
          "cannot read {}: it is a broken link, to a file that is missing", path.string());
    if (code == ENOMEM) {
      throw OutOfMemory(fmt::format("cannot map {}: {}", path.string(),
                                    shortage(size_, "the host", free_host_memory())));
    }
    fail("cannot read {}: {}", path.string(), std::generic_category().message(code));
  };
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status {};
  if (file.value < 0 || fstat(file.value, &status) != 0) refuse();
  check(S_ISREG(status.st_mode), "cannot read {}: not a regular file", path.string());
  size_ = status.st_size;
  if (size_ == 0) return;
  void* memory = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.value, 0);
  if (memory == MAP_FAILED) refuse();
  data_ = static_cast<std::byte*>(memory);
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
}

void MappedFile::release(std::span<const std::byte> range) const {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t start = range.data() - data_;
  const size_t first = start / page * page;
  madvise(data_ + first, start + range.size() - first, MADV_DONTNEED);
}

}  // namespace packdot
