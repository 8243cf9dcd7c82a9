#include "backends/webgpu/recorder.h"
#include "core/check.h"

namespace packdot::webgpu {

void encode(Recorder& /*recorder*/, const Route& /*op*/) { fail("route: not on webgpu"); }
void encode(Recorder& /*recorder*/, const Experts& /*op*/) { fail("experts: not on webgpu"); }

}  // namespace packdot::webgpu
