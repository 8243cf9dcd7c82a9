#include "packdot/interrupt.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "core/interrupt.h"

namespace packdot {
namespace {

thread_local const std::function<void()>* current_poll = nullptr;

}  // namespace

InterruptScope::InterruptScope(std::function<void()> poll)
    : poll_(std::move(poll)), outer_(std::exchange(current_poll, &poll_)) {}

InterruptScope::~InterruptScope() { current_poll = outer_; }

void poll_interrupt() {
  const std::function<void()>* poll = current_poll;
  if (poll == nullptr || !*poll) return;
  const InterruptScope quiet({});  // in case it calls the library itself
  (*poll)();
}

void interruptible_sleep(std::chrono::milliseconds time) {
  constexpr std::chrono::milliseconds kSlice(50);
  for (; time.count() > 0; time -= kSlice) {
    std::this_thread::sleep_for(std::min(time, kSlice));
    poll_interrupt();
  }
}

}  // namespace packdot
