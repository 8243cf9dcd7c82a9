#include "threads.h"

#include <pthread.h>

#include <chrono>

#include "support.h"

namespace packdot::python {
namespace {

using Clock = std::chrono::steady_clock;

/// Taking the GIL from a busy thread costs up to 5 ms.
constexpr auto kPollPeriod = std::chrono::milliseconds(100);

unsigned long main_thread = 0;

/// Grows in each child of fork, before that has a second thread.
int forks = [] {
  pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return 0;
}();

void poll_signals(Clock::time_point& next) {
  if (Clock::now() < next || PyThread_get_thread_ident() != main_thread) return;
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  next = Clock::now() + kPollPeriod;
}

void warn_in_python(std::string_view message) {
  constexpr int kCallerOfPackage = 2;
  const nb::gil_scoped_acquire gil;
  if (PyErr_WarnFormat(PyExc_UserWarning, kCallerOfPackage, "%s", std::string(message).c_str()) !=
      0) {
    throw nb::python_error();
  }
}

}  // namespace

Unattended::Unattended()
    : scope_([next = Clock::now() + kPollPeriod]() mutable { poll_signals(next); }),
      warnings_(warn_in_python),
      state_(PyEval_SaveThread()) {}

Unattended::~Unattended() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    // An interpreter that is ending unwinds its daemon threads here, which would abort the process.
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

void Unattended::find_main_thread() {
  const nb::object thread = nb::module_::import_("threading").attr("main_thread")();
  main_thread = nb::cast<unsigned long>(thread.attr("ident"));
}

Turns::Turns() : forks_when_taken_(forks) {}

void Turns::lock() {
  check(owner_ != std::this_thread::get_id(),
        "a callback or a signal handler cannot use what the call around it is using");
  while (!mutex_.try_lock_for(kPollPeriod)) {
    check(forks_when_taken_ == forks,
          "another thread was using this device when the process forked: open a new one, or start "
          "the process with spawn");
    poll_interrupt();
  }
  forks_when_taken_ = forks;
  owner_ = std::this_thread::get_id();
}

void Turns::unlock() {
  owner_ = std::thread::id();
  mutex_.unlock();
}

}  // namespace packdot::python
