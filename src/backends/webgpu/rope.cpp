// Rotary positions and the append to the cache, apart or as one.
#include "backends/webgpu/recorder.h"
#include "core/math.h"

namespace packdot::webgpu {
namespace {

constexpr int kRopeThreads = 128;

void bind_cache(Kernel& kernel, const KvAppend& op, const Run& run) {
  kernel.reads("v", run.rows(op.v))
      .reads("slots", run.cols(op.slots))
      .writes("keys", op.cache.keys)
      .writes("values", op.cache.values)
      .pass("kv_heads", op.cache.kv_heads)
      .pass("page_tokens", op.cache.page_tokens);
}

void turn(Recorder& recorder, const QkNormRope& op, const KvAppend& append) {
  const int64_t pairs = op.frequencies.cols;
  const int team = team_for(pairs, kRopeThreads);
  const int64_t heads = (op.q.cols + op.k.cols) / (2 * pairs);
  for (const Run& run : recorder.runs(op.q.rows, {op.q, op.k, append.v})) {
    Kernel kernel("rope", kRopeThreads);
    bind_cache(kernel, append, run);
    kernel.writes("q", run.rows(op.q))
        .writes("k", run.rows(op.k))
        .reads("positions", run.cols(op.positions))
        .reads("frequencies", op.frequencies)
        .reads("q_norm", op.q_norm.weight)
        .reads("k_norm", op.k_norm.weight)
        .define("TEAM", team)
        .define("PAIRS", pairs)
        .define("EACH", ceil_div(pairs, team))
        .pass("heads", heads)
        .define("ADJACENT", op.pairing == RopePairing::Adjacent)
        .pass("magnitude", op.magnitude)
        .pass("q_eps", op.q_norm.eps)
        .pass("k_eps", op.k_norm.eps);
    recorder.dispatch_threads(std::move(kernel), run.count * heads * team);
  }
}

}  // namespace

void encode(Recorder& recorder, const QkNormRope& op) { turn(recorder, op, {}); }

void encode(Recorder& recorder, const DecodeStep& op) {
  if (op.value_norm.weight) encode(recorder, RmsNorm{op.append.v, op.append.v, op.value_norm});
  turn(recorder, op.rope, op.append);
}

void encode(Recorder& recorder, const KvAppend& op) {
  if (op.rope) return turn(recorder, *op.rope, op);
  for (const Run& run : recorder.runs(op.k.rows, {op.k, op.v})) {
    Kernel kernel("kv_append", kRopeThreads);
    bind_cache(kernel, op, run);
    kernel.reads("k", run.rows(op.k));
    recorder.dispatch_threads(std::move(kernel),
                              run.count * op.cache.kv_heads * ceil_div(op.cache.head_size(), 2));
  }
}

}  // namespace packdot::webgpu
