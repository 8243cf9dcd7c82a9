#include <cmath>

#include "backends/webgpu/recorder.h"
#include "core/math.h"
#include "ops/activation.h"

namespace packdot::webgpu {
namespace {

constexpr int kRowThreads = 256;

int64_t fours_in(const Run& run, const Tensor& y) { return run.count * ceil_div(y.cols, 4); }

}  // namespace

void encode(Recorder& recorder, const RmsNorm& op) {
  const int64_t size = op.norm.weight.cols;
  const int team = team_for(size / 4, kRowThreads);
  for (const Run& run : recorder.runs(op.x.rows, {op.x, op.y})) {
    recorder.dispatch_threads(Kernel("rms_norm", kRowThreads)
                                  .reads("x", run.rows(op.x))
                                  .reads("norm", op.norm.weight)
                                  .writes("y", run.rows(op.y))
                                  .define("TEAM", team)
                                  .pass("eps", op.norm.eps),
                              run.count * (op.x.cols / size) * team);
  }
}

void encode(Recorder& recorder, const NormAdd& op) {
  const int team = team_for(op.x.cols / 4, kRowThreads);
  for (const Run& run : recorder.runs(op.x.rows, {op.x, op.z, op.residual, op.y})) {
    recorder.dispatch_threads(Kernel("norm_add", kRowThreads)
                                  .reads("x", run.rows(op.x))
                                  .reads("z", run.rows(op.z))
                                  .reads("norm", op.norm.weight)
                                  .reads("x_norm", op.x_norm.weight)
                                  .reads("z_norm", op.z_norm.weight)
                                  .reads("residual", run.rows(op.residual))
                                  .writes("y", run.rows(op.y))
                                  .define("TEAM", team)
                                  .pass("eps", op.norm.eps)
                                  .pass("x_eps", op.x_norm.eps)
                                  .pass("z_eps", op.z_norm.eps)
                                  .pass("scale", op.scale),
                              run.count * team);
  }
}

void pass_activation(Kernel& kernel, Activation activation) {
  const ActivationTerms terms(activation);
  kernel.define("CLAMPED", std::isfinite(terms.limit))
      .pass("linear", terms.linear)
      .pass("cubic", terms.cubic)
      .pass("limit", terms.limit)
      .pass("shift", terms.shift);
}

void encode(Recorder& recorder, const SwiGlu& op) {
  for (const Run& run : recorder.runs(op.y.rows, {op.x, op.up, op.y})) {
    Kernel kernel("swiglu", kRowThreads);
    kernel.reads("gate", run.rows(gates_of(op)))
        .reads("up", run.rows(ups_of(op)))
        .writes("y", run.rows(op.y));
    pass_activation(kernel, op.activation);
    recorder.dispatch_threads(std::move(kernel), fours_in(run, op.y));
  }
}

void encode(Recorder& recorder, const SoftCap& op) {
  for (const Run& run : recorder.runs(op.y.rows, {op.x, op.y})) {
    recorder.dispatch_threads(Kernel("soft_cap", kRowThreads)
                                  .reads("x", run.rows(op.x))
                                  .writes("y", run.rows(op.y))
                                  .pass("cap", op.cap),
                              fours_in(run, op.y));
  }
}

void encode(Recorder& recorder, const SigmoidGate& op) {
  for (const Run& run : recorder.runs(op.y.rows, {op.x, op.gate, op.y})) {
    recorder.dispatch_threads(Kernel("sigmoid_gate", kRowThreads)
                                  .reads("x", run.rows(op.x))
                                  .reads("gate", run.rows(op.gate))
                                  .writes("y", run.rows(op.y)),
                              fours_in(run, op.y));
  }
}

void encode(Recorder& recorder, const WeightedSum& op) {
  for (const Run& run : recorder.runs(op.y.rows, {op.x, op.y, op.z})) {
    recorder.dispatch_threads(Kernel("weighted_sum", kRowThreads)
                                  .reads("x", run.rows(op.x))
                                  .reads("z", run.rows(op.z))
                                  .writes("y", run.rows(op.y))
                                  .pass("a", op.a)
                                  .pass("b", op.b),
                              fours_in(run, op.y));
  }
}

void encode(Recorder& recorder, const GatherRows& op) {
  std::vector<Run> windows = recorder.runs(op.x.rows, {op.x});
  if (windows.empty()) windows.push_back({0, 0});
  for (const Run& run : recorder.runs(op.y.rows, {op.y}, 4)) {
    for (const Run& window : windows) {
      recorder.dispatch_threads(Kernel("gather_rows", kRowThreads)
                                    .reads("x", window.rows(op.x))
                                    .reads("indices", run.cols(op.indices))
                                    .writes("y", run.rows(op.y))
                                    .pass("first_row", window.first)
                                    .pass("all_rows", op.x.rows),
                                fours_in(run, op.y));
    }
  }
}

void encode(Recorder& recorder, const GatherCols& op) {
  const int64_t each = op.orders ? op.orders.cols : 1;
  const Tensor by_token = {op.y.memory,        op.y.type,          op.x.rows,
                           each * op.y.stride, each * op.y.stride, op.y.offset};
  for (const Run& tokens : recorder.runs(op.x.rows, {op.x, by_token, op.orders})) {
    const Run rows = {tokens.first * each, tokens.count * each};
    recorder.dispatch_threads(Kernel("gather_cols", kRowThreads)
                                  .reads("x", tokens.rows(op.x))
                                  .reads("columns", op.columns)
                                  .reads("orders", tokens.rows(op.orders))
                                  .writes("y", rows.rows(op.y)),
                              fours_in(rows, op.y));
  }
}

void encode(Recorder& recorder, const Argmax& op) {
  for (const Run& run : recorder.runs(op.x.rows, {op.x})) {
    recorder.dispatch(Kernel("argmax", kRowThreads)
                          .define("FINITE", op.finite)
                          .reads("x", run.rows(op.x))
                          .writes("y", run.cols(op.indices)),
                      run.count);
  }
}

void encode(Recorder& recorder, const Sample& op) {
  const int64_t changed_cols = op.biases || op.masks ? op.x.cols : 0;
  for (const Run& run : recorder.runs(op.x.rows, {op.x}, 4 * changed_cols)) {
    const Tensor changed = changed_cols > 0
                               ? recorder.scratch(Scratch::kFirst, DType::F32, run.count, op.x.cols)
                               : Tensor();
    recorder.dispatch(Kernel("sample", kRowThreads)
                          .reads("x", run.rows(op.x))
                          .reads("settings", run.rows(op.settings))
                          .reads("biases", op.biases)
                          .reads("masks", op.masks)
                          .writes("changed", changed)
                          .writes("tokens", run.cols(op.tokens))
                          .writes("logprobs", run.rows(op.logprobs))
                          .writes("alternatives", run.rows(op.alternatives)),
                      run.count);
  }
}

}  // namespace packdot::webgpu
