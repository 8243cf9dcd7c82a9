#include "backends/cuda/launcher.h"
#include "core/check.h"

namespace packdot::cuda {

void encode(Launcher& /*launcher*/, const TransposedLinear& /*op*/) {
  fail("CUDA has no transposed_linear");
}

}  // namespace packdot::cuda
