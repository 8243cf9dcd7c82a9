#include "ops/delta_net.h"

#include "backends/webgpu/recorder.h"

namespace packdot::webgpu {

void encode(Recorder& recorder, const DeltaNet& op) {
  const DeltaShape shape(op);
  recorder.dispatch(Kernel("delta_net", team_for(shape.size, kMaxDeltaHeadSize))
                        .reads("qkv", op.qkv)
                        .reads("z", op.z)
                        .reads("b", op.b)
                        .reads("a", op.a)
                        .reads("taps", op.taps)
                        .reads("rates", op.rates)
                        .reads("a_bias", op.a_bias)
                        .reads("norm", op.norm.weight)
                        .reads("query_starts", op.query_starts)
                        .reads("sources", op.sources)
                        .reads("targets", op.targets)
                        .reads("snapshots", op.snapshots)
                        .reads("snapshot_tokens", op.snapshot_tokens)
                        .reads("intermediates", op.intermediates)
                        .writes("states", op.states)
                        .writes("y", op.y)
                        .define("SIZE", shape.size)
                        .define("FOURS", shape.size / 4)
                        .define("TILED", shape.tiled)
                        .pass("sigmoid_gate", op.sigmoid_gate)
                        .pass("heads", shape.heads)
                        .pass("key_heads", shape.key_heads)
                        .pass("head_floats", shape.head_floats())
                        .pass("eps", op.norm.eps)
                        .pass("unit_eps", kDeltaEps)
                        .pass("slow_decay", kSlowDecay),
                    op.sources.cols * shape.heads,
                    8.0 * static_cast<double>(op.qkv.rows * shape.heads * shape.size * shape.size));
}

}  // namespace packdot::webgpu
