#include "backends/cpu/kernels.h"
#include "core/check.h"

PACKDOT_SIMD_BEGIN

void reserve(const AddLora& /*op*/, Workspace& /*workspace*/) { fail("the CPU has no lora"); }
void run(const AddLora& /*op*/, Worker& /*worker*/, Workspace& /*workspace*/) {}

PACKDOT_SIMD_END
