#pragma once

#include <chrono>

#include "packdot/interrupt.h"

namespace packdot {

/// Sleeps, and polls meanwhile.
void interruptible_sleep(std::chrono::milliseconds time);

}  // namespace packdot
