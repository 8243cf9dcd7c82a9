#include "backends/cpu/kernels.h"
#include "core/check.h"

PACKDOT_SIMD_BEGIN

void reserve(const Route& /*op*/, Workspace& /*workspace*/) { fail("route: not on the CPU"); }
void reserve(const Experts& /*op*/, Workspace& /*workspace*/) { fail("experts: not on the CPU"); }
void run(const Route& /*op*/, Worker& /*worker*/, Workspace& /*workspace*/) {}
void run(const Experts& /*op*/, Worker& /*worker*/, Workspace& /*workspace*/) {}

PACKDOT_SIMD_END
