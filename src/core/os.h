// The calls that differ among operating systems. os_linux.cpp and os_macos.cpp each define them,
// and browser.cpp the few that a browser needs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>

namespace packdot::os {

/// 0 where a process cannot ask for huge pages.
size_t huge_page_bytes();
void advise_huge_pages(void* start, size_t bytes);

/// As mincore(2): the lowest bit of a page's flag says whether it has memory.
bool find_resident_pages(void* start, size_t bytes, unsigned char* flags);

/// The bytes that this process can still fill, if need be with the help of swap.
std::optional<uint64_t> available_memory();

/// In bytes, or 0 if the system does not tell.
struct MemoryUse {
  uint64_t anonymous = 0;      ///< resident, and backed by no file
  uint64_t address_space = 0;  ///< what counts against RLIMIT_AS
  uint64_t data = 0;           ///< what counts against RLIMIT_DATA
};
MemoryUse memory_use();

/// The cores' worth of time that this process may take, if there is a limit.
std::optional<double> core_quota();
/// The cores that would hold back threads which wait for each other after every op.
int efficiency_cores();

struct ArmFeatures {
  bool dot_product = false;
  bool i8mm = false;
  /// Arm's own cores multiply twice as fast with i8mm. Apple's and Qualcomm's gain nothing.
  bool fast_i8mm = false;
};
/// Defined only on 64-bit Arm.
ArmFeatures arm_features();

/// Whether this process has forked and not called exec since.
bool began_as_fork();
/// In a child of fork, that is the thread that forked.
bool on_main_thread();

/// For open(2) on a folder, to make a file with no name there.
std::optional<int> unnamed_file_flag();
/// These two set errno if they fail.
bool name_file(int descriptor, const std::filesystem::path& path);
bool flush_to_disk(int descriptor);

}  // namespace packdot::os
