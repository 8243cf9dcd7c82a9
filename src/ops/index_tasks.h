// Writing index vectors, for back ends that compute in host memory. They share this code, so their
// bytes are equal. The tasks of an op may run in any order, and at the same time.
#pragma once

#include <cstdint>

#include "packdot/ops.h"

namespace packdot {

int64_t count_tasks(const IndexQuantize& op);
int64_t count_tasks(const IndexAppend& op);
int64_t count_tasks(const ReorderScales& op);

void run_task(const IndexQuantize& op, int64_t task);
void run_task(const IndexAppend& op, int64_t task);
void run_task(const ReorderScales& op, int64_t task);

}  // namespace packdot
