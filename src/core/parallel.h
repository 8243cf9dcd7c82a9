#pragma once

#include <cstdint>
#include <functional>

namespace packdot {

/// The cores that this process may use: those of its affinity mask, or fewer if its container's
/// quota of time, rounded up, is lower.
int core_count();
/// `requested`, or if that is 0 what OMP_NUM_THREADS says, but never more than the cores: threads
/// that wait for each other after every op crawl when they have to share one.
int thread_count(int requested);

/// Calls `body(index, count)` on `count` threads at once, which may be fewer than `threads`. The
/// caller has index 0. `body` must not throw.
void run_team(int threads, const std::function<void(int index, int count)>& body);

/// Calls `body(first, end)` on runs of `grain` indices that cover [0, count), on several threads.
/// If calls throw, one of the exceptions reaches the caller.
void parallel_for(int64_t count, int64_t grain, int threads,
                  const std::function<void(int64_t, int64_t)>& body);

}  // namespace packdot
