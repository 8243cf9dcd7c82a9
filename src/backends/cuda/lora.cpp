#include "backends/cuda/launcher.h"
#include "core/check.h"

namespace packdot::cuda {

void encode(Launcher& /*launcher*/, const AddLora& /*op*/) { fail("CUDA has no lora"); }

}  // namespace packdot::cuda
