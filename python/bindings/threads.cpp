#include "threads.h"

#include <chrono>

#include "core/check.h"
#include "core/interrupt.h"

namespace packdot::python {
namespace {

using Clock = std::chrono::steady_clock;

/// Taking the GIL from a busy thread costs up to 5 ms.
constexpr auto kPollPeriod = std::chrono::milliseconds(100);

}  // namespace

Unattended::Unattended()
    : scope_([next = Clock::now() + kPollPeriod]() mutable {
        if (Clock::now() < next) return;
        const nb::gil_scoped_acquire gil;
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
        next = Clock::now() + kPollPeriod;
      }) {}

void Turns::lock() {
  check(owner_ != std::this_thread::get_id(),
        "a callback or a signal handler cannot use what the call around it is using");
  while (!mutex_.try_lock_for(kPollPeriod)) poll_interrupt();
  owner_ = std::this_thread::get_id();
}

void Turns::unlock() {
  owner_ = std::thread::id();
  mutex_.unlock();
}

}  // namespace packdot::python
