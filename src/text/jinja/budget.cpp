#include "text/jinja/budget.h"

#include "core/check.h"

namespace packdot::jinja {
namespace {

// Not passed around, so that no way of building a value can escape the count.
thread_local size_t work_left = 0;

}  // namespace

void reset_work() { work_left = kMaxSteps * kStepCost; }

void spend(size_t cost) {
  check(cost <= work_left, "rendering takes more than the limit of {} steps", kMaxSteps);
  work_left -= cost;
}

Level::Level(int& depth, int limit, const char* what) : depth_(depth) {
  check(depth < limit, "{} nest deeper than the limit of {}", what, limit);
  ++depth;
}

}  // namespace packdot::jinja
