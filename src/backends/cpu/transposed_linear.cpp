#include "backends/cpu/kernels.h"
#include "core/check.h"

PACKDOT_SIMD_BEGIN

void reserve(const TransposedLinear& /*op*/, Workspace& /*workspace*/) {
  fail("the CPU has no transposed_linear");
}
void run(const TransposedLinear& /*op*/, Worker& /*worker*/, Workspace& /*workspace*/) {}

PACKDOT_SIMD_END
