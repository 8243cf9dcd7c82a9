#include "core/memory_budget.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <map>
#include <mutex>

#include "core/check.h"
#include "core/fork.h"
#include "core/os.h"
#include "core/sizes.h"

namespace packdot {
namespace {

/// The blocks that have not been seen full.
using Claims = std::map<const std::byte*, size_t>;

/// Never destroyed, since a static object may free its block last.
Claims& claims() {
  static Claims& all = *new Claims;
  return all;
}

/// The bytes of the range's pages that have no memory yet.
uint64_t unfilled(HostRange range) {
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto start = reinterpret_cast<uintptr_t>(range.data());
  const uintptr_t end = (start + range.size() + page - 1) / page;
  std::array<unsigned char, 1 << 14> resident;
  uint64_t pages = 0;
  for (uintptr_t first = start / page; first < end; first += resident.size()) {
    const size_t count = std::min<size_t>(end - first, resident.size());
    if (!os::find_resident_pages(reinterpret_cast<void*>(first * page), count * page,
                                 resident.data()))
      break;
    for (size_t i = 0; i < count; ++i) pages += ~resident[i] & 1;
  }
  return pages * page;
}

uint64_t left_of(uint64_t limit, uint64_t used) { return limit - std::min(limit, used); }

std::optional<uint64_t> unused_within_limit() {
  const char* variable = std::getenv("PACKDOT_MEMORY_LIMIT");
  const std::string_view text = variable != nullptr ? variable : "";
  if (text.empty()) return os::available_memory();
  uint32_t megabytes = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), megabytes);
  check(error == std::errc() && end == text.data() + text.size(),
        "PACKDOT_MEMORY_LIMIT must be a whole number of megabytes, not '{}'", text);
  return left_of(uint64_t{megabytes} * 1'000'000, os::memory_use().anonymous);
}

/// The caller holds the mutex.
std::optional<uint64_t> unclaimed() {
  std::optional<uint64_t> left = unused_within_limit();
  if (!left) return left;
  std::erase_if(claims(), [&](const auto& block) {
    const uint64_t bytes = unfilled({block.first, block.second});
    *left -= std::min(*left, bytes);
    return bytes == 0;
  });
  return left;
}

void check_unclaimed(std::span<const HostRange> ranges) {
  const std::optional<uint64_t> left = unclaimed();
  uint64_t needed = 0;
  for (const HostRange range : ranges) needed += unfilled(range);
  if (left && needed > *left) throw OutOfMemory(shortage(needed, "the host", left));
}

}  // namespace

std::optional<uint64_t> free_host_memory() {
  const std::scoped_lock lock(registry_mutex());
  std::optional<uint64_t> left = unclaimed();
  for (const auto& [resource, usage] :
       {std::pair(RLIMIT_AS, &os::MemoryUse::address_space), {RLIMIT_DATA, &os::MemoryUse::data}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) continue;
    left = std::min(left.value_or(UINT64_MAX), left_of(limit.rlim_cur, os::memory_use().*usage));
  }
  return left;
}

void check_host_room(std::span<const HostRange> ranges) {
  size_t bytes = 0;
  for (const HostRange range : ranges) bytes += range.size();
  if (bytes < kLeastChecked) return;
  const std::scoped_lock lock(registry_mutex());
  check_unclaimed(ranges);
}

void claim_block(HostRange block) {
  const std::scoped_lock lock(registry_mutex());
  check_unclaimed({&block, 1});
  claims()[block.data()] = block.size();
}

void forget_block(const std::byte* start) {
  const std::scoped_lock lock(registry_mutex());
  claims().erase(start);
}

}  // namespace packdot
