#include "backends/cuda/launcher.h"
#include "core/check.h"

namespace packdot::cuda {

void encode(Launcher& /*launcher*/, const Route& /*op*/) { fail("route: not on cuda"); }
void encode(Launcher& /*launcher*/, const Experts& /*op*/) { fail("experts: not on cuda"); }

}  // namespace packdot::cuda
