#include "backends/cuda/kernels/rope.h"

#include "backends/cuda/encoder.h"
#include "backends/cuda/operands.h"

namespace packdot::cuda {

void encode(Encoder& encoder, const QkNormRope& op) {
  const RopeArgs args = rope_args_of(op);
  const int64_t warps = args.tokens * (args.q.heads + args.k.heads);
  encoder.launch(rope_kernel(), {ceil_div(warps, kRopeWarps), kRopeWarps * kWarp}, args);
}

}  // namespace packdot::cuda
