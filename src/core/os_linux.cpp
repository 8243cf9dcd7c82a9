#include <fcntl.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <string>

#include "core/cgroup.h"
#include "core/os.h"

namespace packdot::os {

size_t huge_page_bytes() { return size_t{2} << 20; }

void advise_huge_pages(void* start, size_t bytes) { madvise(start, bytes, MADV_HUGEPAGE); }

bool find_resident_pages(void* start, size_t bytes, unsigned char* flags) {
  return mincore(start, bytes, flags) == 0;
}

std::optional<uint64_t> available_memory() { return unused_memory(); }

MemoryUse memory_use() {
  const auto bytes = [](const char* name) {
    return static_cast<uint64_t>(named_number("/proc/self/status", name).value_or(0));
  };
  return {bytes("RssAnon:"), bytes("VmSize:"), bytes("VmData:")};
}

std::optional<double> core_quota() { return cpu_quota(); }

int efficiency_cores() { return 0; }

#ifdef __aarch64__
ArmFeatures arm_features() {
  constexpr uint64_t kQualcomm = 0x51;
  constexpr uint64_t kApple = 0x61;
  uint64_t processor = 0;
  if ((getauxval(AT_HWCAP) & HWCAP_CPUID) != 0) asm volatile("mrs %0, midr_el1" : "=r"(processor));
  const uint64_t implementer = processor >> 24 & 0xFF;
  return {.dot_product = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0,
          .i8mm = (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0,
          .fast_i8mm = implementer != kQualcomm && implementer != kApple};
}
#endif

bool began_as_fork() {
  constexpr unsigned kForkNoExec = 0x40;
  std::string stat;
  std::getline(std::ifstream("/proc/self/stat"), stat);
  const char* after_name = stat.c_str() + (stat.rfind(')') + 1);
  unsigned flags = 0;
  return std::sscanf(after_name, " %*c %*d %*d %*d %*d %*d %u", &flags) == 1 &&
         (flags & kForkNoExec) != 0;
}

bool on_main_thread() { return gettid() == getpid(); }

/// Naming the file later needs /proc.
std::optional<int> unnamed_file_flag() {
  return access("/proc/self/fd", X_OK) == 0 ? std::optional(O_TMPFILE) : std::nullopt;
}

bool name_file(int descriptor, const std::filesystem::path& path) {
  const std::string self = "/proc/self/fd/" + std::to_string(descriptor);
  return linkat(AT_FDCWD, self.c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

bool flush_to_disk(int descriptor) { return fsync(descriptor) == 0; }

}  // namespace packdot::os
