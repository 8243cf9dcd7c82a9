#include "backends/cuda/kernels/rope.h"

#include "backends/cuda/encoder.h"
#include "backends/cuda/layout.h"

namespace packdot::cuda {

void encode(Encoder& encoder, const QkNormRope& op) {
  const int64_t pairs = op.frequencies.cols;
  const auto heads_of = [&](const Tensor& values, const Norm& norm) {
    return RotatedHeads{rows_of(values), static_cast<int>(values.cols / (2 * pairs)),
                        rows_of(norm.weight), norm.eps};
  };
  const RopeArgs args{.q = heads_of(op.q, op.q_norm),
                      .k = heads_of(op.k, op.k_norm),
                      .tokens = op.q.rows,
                      .pairs = static_cast<int>(pairs),
                      .positions = op.positions.row<int32_t>(0),
                      .frequencies = op.frequencies.row<float>(0),
                      .magnitude = op.magnitude,
                      .adjacent = op.pairing == RopePairing::Adjacent};
  const int64_t warps = args.tokens * (args.q.heads + args.k.heads);
  encoder.launch(rope_kernel(), {ceil_div(warps, kRopeWarps), kRopeWarps * kWarp}, args);
}

}  // namespace packdot::cuda
