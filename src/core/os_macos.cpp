#include <fcntl.h>
#include <fmt/format.h>
#include <mach/mach.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <string>
#include <string_view>

#include "core/os.h"

namespace packdot::os {
namespace {

/// Zeros if this system has no such name.
template <class T>
T sysctl_value(const std::string& name) {
  T value{};
  size_t size = sizeof(value);
  return sysctlbyname(name.c_str(), &value, &size, nullptr, 0) == 0 ? value : T{};
}

}  // namespace

size_t huge_page_bytes() { return 0; }

void advise_huge_pages(void* /*start*/, size_t /*bytes*/) {}

/// A page that was compressed has been filled all the same.
bool find_resident_pages(void* start, size_t bytes, unsigned char* flags) {
  if (mincore(start, bytes, reinterpret_cast<char*>(flags)) != 0) return false;
  for (size_t i = 0; i < bytes / getpagesize(); ++i)
    flags[i] = (flags[i] & (MINCORE_INCORE | MINCORE_PAGED_OUT)) != 0 ? 1 : 0;
  return true;
}

/// Swap grows as it is needed, so other programs give way with all but their wired pages.
std::optional<uint64_t> available_memory() {
  const mach_port_t host = mach_host_self();
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
  const kern_return_t status =
      host_statistics64(host, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &count);
  mach_port_deallocate(mach_task_self(), host);
  const auto total = sysctl_value<uint64_t>("hw.memsize");
  if (status != KERN_SUCCESS || total == 0) return std::nullopt;
  const uint64_t wired = uint64_t{pages.wire_count} * vm_kernel_page_size;
  return total - std::min(total, wired + memory_use().anonymous);
}

MemoryUse memory_use() {
  task_vm_info_data_t task{};
  mach_msg_type_number_t count = TASK_VM_INFO_COUNT;
  if (task_info(mach_task_self(), TASK_VM_INFO, reinterpret_cast<task_info_t>(&task), &count) !=
      KERN_SUCCESS) {
    return {};
  }
  return {.anonymous = task.internal + task.compressed, .address_space = task.virtual_size};
}

std::optional<double> core_quota() { return std::nullopt; }

int efficiency_cores() {
  int cores = 0;
  for (int level = 0; level < sysctl_value<int>("hw.nperflevels"); ++level) {
    const std::string prefix = fmt::format("hw.perflevel{}.", level);
    if (std::string_view(sysctl_value<std::array<char, 64>>(prefix + "name").data()) ==
        "Efficiency") {
      cores += sysctl_value<int>(prefix + "logicalcpu");
    }
  }
  return cores;
}

#ifdef __aarch64__
ArmFeatures arm_features() {
  return {.dot_product = true, .i8mm = sysctl_value<int>("hw.optional.arm.FEAT_I8MM") != 0};
}
#endif

bool began_as_fork() {
  std::array<int, 4> name = {CTL_KERN, KERN_PROC, KERN_PROC_PID, getpid()};
  kinfo_proc process{};
  size_t size = sizeof(process);
  return sysctl(name.data(), name.size(), &process, &size, nullptr, 0) == 0 &&
         (process.kp_proc.p_flag & P_EXEC) == 0;
}

bool on_main_thread() { return pthread_main_np() != 0; }

std::optional<int> unnamed_file_flag() { return std::nullopt; }

bool name_file(int /*descriptor*/, const std::filesystem::path& /*path*/) {
  errno = ENOTSUP;
  return false;
}

/// fsync stops at the drive's cache here, but is all that some file systems offer.
bool flush_to_disk(int descriptor) {
  return fcntl(descriptor, F_FULLFSYNC) == 0 || fsync(descriptor) == 0;
}

}  // namespace packdot::os
