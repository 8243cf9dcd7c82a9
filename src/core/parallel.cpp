#include "core/parallel.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <exception>
#include <future>
#include <system_error>
#include <thread>
#include <vector>

#include "core/check.h"
#include "core/fork.h"
#include "core/interrupt.h"
#include "core/os.h"

namespace packdot {
namespace {

thread_local bool in_own_team = false;

/// With threads that end with the call, and so leave nothing for a further fork to inherit.
void run_own_team(int threads, const std::function<void(int, int)>& body) {
  std::promise<int> started;
  const auto member = [&body, count = started.get_future().share()](int index) {
    in_own_team = true;
    body(index, count.get());
    in_own_team = false;
  };
  std::vector<std::thread> others;
  others.reserve(threads);
  try {
    for (int index = 1; index < threads; ++index) others.emplace_back(member, index);
  } catch (const std::system_error& error) {
    static_cast<void>(error);  // a smaller team does the same work
  }
  started.set_value(static_cast<int>(others.size()) + 1);
  member(0);
  for (std::thread& other : others) other.join();
}

}  // namespace

int core_count() {
  static const double quota = std::ceil(os::core_quota().value_or(HUGE_VAL));
  return static_cast<int>(std::min<double>(omp_get_num_procs(), quota));
}

int thread_count(int requested) {
  constexpr int kMostThreads = 1024;
  check(requested >= 0 && requested <= kMostThreads, "the thread count must be 0 to {}, not {}",
        kMostThreads, requested);
  if (requested > 0) return std::min(requested, core_count());
  static const int slow = os::efficiency_cores();
  return std::min(omp_get_max_threads(), std::max(core_count() - slow, 1));
}

void run_team(int threads, const std::function<void(int, int)>& body) {
  if (threads == 1 || in_own_team) return body(0, 1);
  // OpenMP would wait for ever for the pool that this thread had in the parent, which another
  // library may have started.
  if (fork_count() > 0 && os::on_main_thread()) return run_own_team(threads, body);
#pragma omp parallel num_threads(threads)
  body(omp_get_thread_num(), omp_get_num_threads());
}

void parallel_for(int64_t count, int64_t grain, int threads,
                  const std::function<void(int64_t, int64_t)>& body) {
  const int team = thread_count(threads);
  std::atomic<int64_t> next = 0;
  std::exception_ptr error;
  std::atomic_flag failed;
  run_team(count > grain ? team : 1, [&](int /*index*/, int /*count*/) {
    try {
      for (int64_t first = next.fetch_add(grain); first < count && !failed.test();
           first = next.fetch_add(grain)) {
        poll_interrupt();
        body(first, std::min(first + grain, count));
      }
    } catch (...) {
      if (!failed.test_and_set()) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace packdot
