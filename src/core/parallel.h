#pragma once

#include <cstdint>
#include <functional>

namespace packdot {

/// The cores that this process may use: those of its affinity mask, or fewer if its container's
/// quota of time, rounded up, is lower.
int core_count();
/// `requested`, or if that is 0 what OMP_NUM_THREADS says, or else one for each core.
int thread_count(int requested);

/// Calls `body(first, end)` on runs of `grain` indices that cover [0, count), on several threads.
/// If calls throw, one of the exceptions reaches the caller.
void parallel_for(int64_t count, int64_t grain, int threads,
                  const std::function<void(int64_t, int64_t)>& body);

}  // namespace packdot
