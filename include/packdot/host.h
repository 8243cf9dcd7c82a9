// The host's memory and threads, for callers whose own work should get them as the library's does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "packdot/export.h"

namespace packdot {

/// The most bytes that could be allocated and filled now, if the system tells.
PACKDOT_API std::optional<uint64_t> free_host_memory();

/// Uninitialised and aligned to 256 bytes. A large block asks for huge pages, and is refused with
/// OutOfMemory if there is no room to fill it.
PACKDOT_API std::shared_ptr<std::byte> allocate_host(size_t bytes);

/// As the library's messages give a size: "1.25 GB".
PACKDOT_API std::string readable_size(uint64_t bytes);

/// `requested`, or if that is 0 what OMP_NUM_THREADS says, but never more than the cores: threads
/// that wait for each other after every op crawl when they have to share one.
PACKDOT_API int thread_count(int requested);

/// Calls `body(first, end)` on runs of `grain` indices that cover [0, count), on several threads.
/// If calls throw, one of the exceptions reaches the caller.
PACKDOT_API void parallel_for(int64_t count, int64_t grain, int threads,
                              const std::function<void(int64_t, int64_t)>& body);

}  // namespace packdot
