// core/parallel.h for a browser, where threads would need a page that is isolated by its server.
#include <algorithm>

#include "core/interrupt.h"
#include "core/parallel.h"

namespace packdot {

int core_count() { return 1; }

int thread_count(int /*requested*/) { return 1; }

void parallel_for(int64_t count, int64_t grain, int /*threads*/,
                  const std::function<void(int64_t, int64_t)>& body) {
  for (int64_t first = 0; first < count; first += grain) {
    poll_interrupt();
    body(first, std::min(first + grain, count));
  }
}

}  // namespace packdot
