#include "core/parallel.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <exception>

#include "core/cgroup.h"
#include "core/check.h"
#include "core/interrupt.h"

namespace packdot {

int core_count() {
  static const double quota = std::ceil(cpu_quota().value_or(HUGE_VAL));
  return static_cast<int>(std::min<double>(omp_get_num_procs(), quota));
}

int thread_count(int requested) {
  constexpr int kMostThreads = 1024;
  check(requested >= 0 && requested <= kMostThreads, "the thread count must be 0 to {}, not {}",
        kMostThreads, requested);
  if (requested > 0) return requested;
  // OpenMP's own default follows the affinity mask, but knows nothing of quotas.
  const int threads = omp_get_max_threads();
  return std::getenv("OMP_NUM_THREADS") != nullptr ? threads : std::min(threads, core_count());
}

void parallel_for(int64_t count, int64_t grain, int threads,
                  const std::function<void(int64_t, int64_t)>& body) {
  const int team = thread_count(threads);
  std::exception_ptr error;
  std::atomic_flag failed;
#pragma omp parallel for schedule(dynamic) num_threads(team) if (count > grain)
  for (int64_t first = 0; first < count; first += grain) {
    if (failed.test()) continue;
    try {
      poll_interrupt();
      body(first, std::min(first + grain, count));
    } catch (...) {
      if (!failed.test_and_set()) error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace packdot
