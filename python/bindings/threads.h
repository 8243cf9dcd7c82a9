// How a call leaves the interpreter to other threads, and still answers Ctrl-C.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "bindings.h"
#include "packdot/interrupt.h"
#include "packdot/warning.h"

namespace packdot::python {

/// While it lives the GIL is released, and Python's signal handlers run now and then. What they
/// raise cancels the call. Warnings become Python's.
class Unattended {
 public:
  Unattended();
  Unattended(const Unattended&) = delete;
  Unattended& operator=(const Unattended&) = delete;
  ~Unattended();

  /// Finds the one thread on which Python runs signal handlers.
  static void find_main_thread();

 private:
  InterruptScope scope_;
  WarningScope warnings_;
  PyThreadState* state_;
};

/// Guards what one thread at a time may use. Take it only while Unattended: a thread that holds it
/// may need the GIL.
class Turns {
 public:
  Turns();

  /// Refuses the thread that has it already, as a callback or a signal handler would be, and a
  /// child of fork in which the thread that has it does not exist.
  void lock();
  void unlock();

 private:
  std::timed_mutex mutex_;
  std::atomic<std::thread::id> owner_;
  std::atomic<int> forks_when_taken_;
};

template <class Work>
auto unattended(Work work) {
  const Unattended scope;
  return work();
}

template <class Work>
auto unattended(Turns& turns, Work work) {
  const Unattended scope;
  const std::scoped_lock turn(turns);
  return work();
}

/// For functions that touch no Python object.
using WithoutGil = nb::call_guard<Unattended>;

}  // namespace packdot::python
