#include "backends/webgpu/linear.h"
#include "core/math.h"
#include "ops/op.h"

namespace packdot::webgpu {
namespace {

constexpr int kChooseThreads = 128;
static_assert(kMaxChosenExperts <= kChooseThreads);

/// Sorts the pairs of some tokens by expert.
Tensor sorted_runs(Recorder& recorder, const Tensor& experts, int count) {
  const int64_t pairs = experts.rows * experts.cols;
  const int length = run_length_for(recorder.limits(), pairs / count);
  const int64_t busy = std::min<int64_t>(count, pairs);
  const Tensor runs =
      recorder.scratch(Scratch::kRuns, DType::I32, busy + (pairs - busy) / length, 1 + length);
  recorder.dispatch(Kernel("sort_pairs", 256)
                        .reads("experts", experts)
                        .writes("runs", runs)
                        .define("MOST_EXPERTS", kMaxExperts)
                        .pass("count", count),
                    1);
  return runs;
}

void multiply_experts(Recorder& recorder, const Experts& op, const Run& run) {
  const Tensor experts = run.rows(op.experts);
  const Tensor runs = sorted_runs(recorder, experts, op.down.experts());
  const auto for_pairs = [&](Scratch::Slot slot, int64_t cols) {
    return recorder.scratch(slot, DType::F32, run.count * experts.cols, cols);
  };
  const Tensor hidden = for_pairs(Scratch::kHidden, op.down.cols());
  const bool fused = op.gate_up.uniform();
  const Tensor gated = fused ? hidden : for_pairs(Scratch::kOutputs, 2 * hidden.cols);
  encode_grouped(recorder,
                 {.x = run.rows(op.x),
                  .weights = op.gate_up,
                  .y = gated,
                  .norm = op.norm,
                  .bias = op.gate_up_bias,
                  .swiglu = fused,
                  .activation = op.activation},
                 runs);
  if (!fused) encode(recorder, SwiGlu{gated, hidden, op.activation});

  const Tensor outputs = for_pairs(Scratch::kOutputs, op.y.cols);
  encode_grouped(recorder, {.x = hidden, .weights = op.down, .y = outputs, .bias = op.down_bias},
                 runs);
  recorder.dispatch_threads(Kernel("combine", 256)
                                .reads("outputs", outputs)
                                .reads("experts", experts)
                                .reads("shares", run.rows(op.shares))
                                .reads("residual", run.rows(op.residual))
                                .writes("y", run.rows(op.y))
                                .pass("count", op.down.experts()),
                            run.count * ceil_div(op.y.cols, 4));
}

}  // namespace

void encode(Recorder& recorder, const Route& op) {
  const int64_t count = op.weights.rows;
  const int team = team_for(op.x.cols / 16, 32);
  for (const Run& run : recorder.runs(op.x.rows, {op.x, op.experts, op.shares}, 4 * count)) {
    const Tensor logits = recorder.scratch(Scratch::kFirst, DType::F32, run.count, count);
    recorder.dispatch_threads(Kernel("router", 128)
                                  .reads("x", run.rows(op.x))
                                  .reads("norm", op.norm.weight)
                                  .reads("weights", op.weights)
                                  .reads("bias", op.bias)
                                  .writes("y", logits)
                                  .define("TEAM", team)
                                  .pass("eps", op.norm.eps),
                              run.count * count * team);
    recorder.dispatch(Kernel("choose", kChooseThreads)
                          .reads("logits", logits)
                          .reads("choice_bias", op.choice_bias)
                          .reads("expert_scales", op.expert_scales)
                          .writes("experts", run.rows(op.experts))
                          .writes("shares", run.rows(op.shares))
                          .define("MOST_EXPERTS", kMaxExperts)
                          .define("SIGMOID", op.scoring == Scoring::Sigmoid)
                          .define("NORMALIZE", op.normalize)
                          .pass("routed", routed_experts(op))
                          .pass("chosen", chosen_experts(op))
                          .pass("scale", op.scale),
                      run.count);
  }
}

void encode(Recorder& recorder, const Experts& op) {
  const int64_t widest = std::max({op.x.cols, 2 * op.down.cols(), op.y.cols});
  const int64_t scratch = 4 * op.experts.cols * round_up(widest, kChunk);
  for (const Run& run :
       recorder.runs(op.x.rows, {op.x, op.y, op.residual, op.experts, op.shares}, scratch)) {
    multiply_experts(recorder, op, run);
  }
}

}  // namespace packdot::webgpu
