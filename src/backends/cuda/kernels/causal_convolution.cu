#include "backends/cuda/kernels/causal_convolution.h"
#include "backends/cuda/kernels/elementwise.cuh"

namespace packdot::cuda {
namespace {

using Args = CausalConvolutionArgs;

/// Four channels of one sequence.
class Channels {
 public:
  PACKDOT_DEVICE Channels(const Args& args, int sequence, int64_t col)
      : args_(args),
        first_(args.sequences.start_of(sequence)),
        tokens_(args.sequences.start_of(sequence + 1) - first_),
        source_(args.sources[sequence]),
        col_(col),
        count_(args.map.cols - col) {}

  PACKDOT_DEVICE int tokens() const { return tokens_; }

  PACKDOT_DEVICE Quad convolved(int row) const {
    const int oldest = max(row - first_, 0) - args_.history;
    Quad sums = {};
    for (int j = 0; j * args_.dilation <= args_.history; ++j) {
      const Quad x = input(oldest + j * args_.dilation),
                 tap = load_floats(args_.taps, j, col_, count_);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.v[i] = fmaf(tap.v[i], x.v[i], sums.v[i]);
    }
    return sums;
  }

  /// From the oldest input on, so that the slot may be the source.
  PACKDOT_DEVICE void store_state(int slot, int after) const {
    if (!is_slot(slot) || after < 1 || after > tokens_) return;
    for (int i = 0; i < args_.history; ++i)
      store_floats(args_.states, slot, in_state(i), count_, input(after - args_.history + i));
  }

 private:
  PACKDOT_DEVICE bool is_slot(int slot) const { return slot >= 0 && slot < args_.slots; }
  PACKDOT_DEVICE int64_t in_state(int i) const { return i * args_.map.cols + col_; }

  /// Those before the first token are in the state.
  PACKDOT_DEVICE Quad input(int token) const {
    if (token >= 0) return load_floats(args_.map.x, first_ + token, col_, count_);
    if (!is_slot(source_)) return {};
    return load_floats(args_.states, source_, in_state(args_.history + token), count_);
  }

  const Args& args_;
  int first_;
  int tokens_;
  int source_;
  int64_t col_;
  int64_t count_;
};

__global__ void causal_convolution(const __grid_constant__ Args args) {
  map_quads(args.map, [&](int64_t row, int64_t col, int64_t count) {
    Quad y = load_floats(args.map.z, row, col, count);
    const int sequence = args.sequences.find(row);
    if (sequence == args.sequences.count) return y;
    const Quad sums = Channels(args, sequence, col).convolved(row);
#pragma unroll
    for (int i = 0; i < 4; ++i) y.v[i] += silu(sums.v[i]);
    return y;
  });
}

__global__ void convolution_states(const __grid_constant__ Args args) {
  const int64_t quads = (args.map.cols + 3) / 4;
  const int64_t index = int64_t{blockIdx.x} * kElementwiseThreads + threadIdx.x;
  const int64_t sequence = index / quads;
  start_next_kernel();
  wait_for_previous_kernel();
  if (sequence >= args.sequences.count) return;
  const Channels own(args, sequence, index % quads * 4);
  if (args.snapshots) own.store_state(args.snapshots[sequence], args.snapshot_tokens[sequence]);
  own.store_state(args.targets[sequence], own.tokens());
}

}  // namespace

Kernel<Args> causal_convolution_kernel() {
  return make_kernel<Args>(causal_convolution, "causal_convolution");
}
Kernel<Args> convolution_states_kernel() {
  return make_kernel<Args>(convolution_states, "convolution_states");
}

}  // namespace packdot::cuda
