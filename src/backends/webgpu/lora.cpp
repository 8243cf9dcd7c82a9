#include "ops/lora.h"

#include "backends/webgpu/recorder.h"
#include "core/math.h"

namespace packdot::webgpu {

void encode(Recorder& recorder, const AddLora& op) {
  constexpr std::string_view kEnds[] = {"end_0", "end_1", "end_2", "end_3",
                                        "end_4", "end_5", "end_6"};
  static_assert(std::size(kEnds) == AddLora::kMostParts - 1);
  const LoraShape shape(op);
  const int team = team_for(op.x.cols / 16, 128);
  for (const Run& run :
       recorder.runs(op.x.rows, {op.x, op.product, op.residual, op.y}, 4 * shape.all_ranks())) {
    const Tensor narrow =
        recorder.scratch(Scratch::kFirst, DType::F32, run.count, shape.all_ranks());
    recorder.dispatch_threads(Kernel("lora_shrink", 128)
                                  .reads("x", run.rows(op.x))
                                  .reads("norm", op.norm.weight)
                                  .reads("adapters", run.cols(op.adapters))
                                  .reads("a", op.a)
                                  .writes("y", narrow)
                                  .define("TEAM", team)
                                  .pass("count", shape.adapters)
                                  .pass("eps", op.norm.eps),
                              run.count * shape.all_ranks() / 2 * team);
    Kernel expand("lora_expand", 128);
    expand.reads("narrow", narrow)
        .reads("adapters", run.cols(op.adapters))
        .reads("b", op.b)
        .reads("product", run.rows(op.product))
        .reads("residual", run.rows(op.residual))
        .writes("y", run.rows(op.y))
        .define("SWIGLU", op.swiglu)
        .pass("count", shape.adapters);
    for (int part = 0; part + 1 < AddLora::kMostParts; ++part)
      expand.pass(kEnds[part], shape.ends[std::min(part, shape.parts - 1)]);
    pass_activation(expand, op.activation);
    recorder.dispatch_threads(std::move(expand), run.count * ceil_div(op.y.cols, 2));
  }
}

}  // namespace packdot::webgpu
