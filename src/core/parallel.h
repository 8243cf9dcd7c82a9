#pragma once

#include <functional>

#include "packdot/host.h"

namespace packdot {

/// The cores that this process may use: those of its affinity mask, or fewer if its container's
/// quota of time, rounded up, is lower.
int core_count();

/// Calls `body(index, count)` on `count` threads at once, which may be fewer than `threads`. The
/// caller has index 0. `body` must not throw.
void run_team(int threads, const std::function<void(int index, int count)>& body);

}  // namespace packdot
