#include "backends/cpu/kernels.h"
#include "ops/delta_net.h"

PACKDOT_SIMD_BEGIN
namespace {

/// The input of a sequence's `token`, which is in its state if negative. It has no elements before
/// the first token of all, and so reads as zeros.
Row input_of(const CausalConvolution& op, const DeltaSequence& sequence, int64_t token) {
  if (token >= 0) return row_of(op.x, sequence.first + token);
  if (sequence.source == nullptr) return row_of(op.x, 0).slice(0, 0);
  return row_of(const_cast<float*>(sequence.source) + (op.history() + token) * op.x.cols,
                op.x.cols);
}

void convolve(const CausalConvolution& op, int64_t m) {
  const Row residual = row_of(op.residual, m), y = row_of(op.y, m);
  const int64_t s = sequence_at(op.query_starts, m);
  if (s < 0) return copy(residual, y);
  const DeltaSequence sequence(op, s);
  const int64_t oldest = std::max<int64_t>(m - sequence.first, 0) - op.history();
  for (int64_t i = 0; i < y.size; i += kLanes) {
    Floats sum = splat(0);
    for (int64_t j = 0; j < op.taps.rows; ++j) {
      const Row input = input_of(op, sequence, oldest + j * op.dilation);
      sum = hn::MulAdd(row_of(op.taps, j).get(i), input.get(i), sum);
    }
    y.set(i, residual.get(i) + times_sigmoid(sum, sum));
  }
}

/// From the oldest input on, so that the state may be the source.
void store_state(const CausalConvolution& op, const DeltaSequence& sequence, int64_t tokens,
                 float* state) {
  if (state == nullptr || tokens < 1 || tokens > sequence.tokens) return;
  for (int64_t i = 0; i < op.history(); ++i) {
    const Row from = input_of(op, sequence, tokens - op.history() + i);
    const Row to = row_of(state + i * op.x.cols, op.x.cols);
    from.size == 0 ? clear(to) : copy(from, to);
  }
}

}  // namespace

void run(const CausalConvolution& op, Worker& worker) {
  for (const int64_t m : worker.share(op.y.rows)) convolve(op, m);
  for (const int64_t s : worker.share(op.sources.cols)) {
    const DeltaSequence sequence(op, s);
    store_state(op, sequence, sequence.snapshot_tokens, sequence.snapshot);
    store_state(op, sequence, sequence.tokens, sequence.target);
  }
}

PACKDOT_SIMD_END
