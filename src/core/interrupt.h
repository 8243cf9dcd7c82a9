#pragma once

#include <chrono>

namespace packdot {

/// Calls the `poll` of this thread's InterruptScope, if it has one. That may throw.
void poll_interrupt();

/// Sleeps, and polls meanwhile.
void interruptible_sleep(std::chrono::milliseconds time);

}  // namespace packdot
