#include "backends/cuda/kernels/rope.h"

#include "backends/cuda/encoder.h"
#include "backends/cuda/operands.h"

namespace packdot::cuda {

void encode(Encoder& encoder, const QkNormRope& op) {
  if (op.positions.rows > 1) refuse("qk_norm_rope with several axes");
  const RopeArgs args = rope_args_of(op);
  constexpr int64_t kResidentWarps = 32;
  const int64_t wanted = kResidentWarps * encoder.gpu().multiprocessors() / args.tokens;
  const auto warps = static_cast<int>(std::clamp<int64_t>(wanted, 1, args.q.heads + args.k.heads));
  encoder.launch(rope_kernel(args.pairs),
                 {ceil_div(args.tokens * warps, kRopeWarps), kRopeWarps * kWarp}, {args, warps});
}

}  // namespace packdot::cuda
