// core/parallel.h, core/fork.h, core/memory_budget.h and core/os.h for a browser. Threads would
// need a page that is isolated by its server, and an allocation that does not fit simply fails.
#include <algorithm>

#include "core/fork.h"
#include "core/interrupt.h"
#include "core/memory_budget.h"
#include "core/os.h"
#include "core/parallel.h"

namespace packdot {

int fork_count() { return 0; }

std::mutex& registry_mutex() {
  static std::mutex mutex;
  return mutex;
}

int core_count() { return 1; }

int thread_count(int /*requested*/) { return 1; }

void parallel_for(int64_t count, int64_t grain, int /*threads*/,
                  const std::function<void(int64_t, int64_t)>& body) {
  for (int64_t first = 0; first < count; first += grain) {
    poll_interrupt();
    body(first, std::min(first + grain, count));
  }
}

std::optional<uint64_t> free_host_memory() { return std::nullopt; }

void check_host_room(std::span<const HostRange> /*ranges*/) {}

void claim_block(HostRange /*block*/) {}

void forget_block(const std::byte* /*start*/) {}

size_t os::huge_page_bytes() { return 0; }

void os::advise_huge_pages(void* /*start*/, size_t /*bytes*/) {}

std::optional<int> os::unnamed_file_flag() { return std::nullopt; }

bool os::name_file(int /*descriptor*/, const std::filesystem::path& /*path*/) { return false; }

/// Its files lie in memory.
bool os::flush_to_disk(int /*descriptor*/) { return true; }

}  // namespace packdot
