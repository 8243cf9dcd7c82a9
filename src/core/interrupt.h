#pragma once

namespace packdot {

/// Calls the `poll` of this thread's InterruptScope, if it has one. That may throw.
void poll_interrupt();

}  // namespace packdot
