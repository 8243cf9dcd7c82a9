#include "backends/cuda/kernels/causal_convolution.h"

#include "backends/cuda/elementwise.h"
#include "backends/cuda/matmul.h"

namespace packdot::cuda {

void encode(Launcher& launcher, const CausalConvolution& op) {
  check_tokens("causal_convolution", std::max({op.y.rows, op.sources.cols, op.states.rows}));
  const auto indices = [](const Tensor& vector) { return vector.row<int32_t>(0); };
  const CausalConvolutionArgs args = {
      .map = {.x = rows_of(op.x),
              .y = rows_of(op.y),
              .rows = op.y.rows,
              .cols = op.y.cols,
              .z = rows_of(op.residual)},
      .taps = rows_of(op.taps),
      .dilation = op.dilation,
      .history = static_cast<int>(op.history()),
      .sequences = {static_cast<int>(op.sources.cols), static_cast<int>(op.y.rows),
                    indices(op.query_starts)},
      .states = rows_of(op.states),
      .slots = static_cast<int>(op.states.rows),
      .sources = indices(op.sources),
      .targets = indices(op.targets),
      .snapshots = indices(op.snapshots),
      .snapshot_tokens = indices(op.snapshot_tokens)};
  launcher.launch(causal_convolution_kernel(), quad_grid(op.y), args);
  launcher.launch(convolution_states_kernel(),
                  quad_grid({.rows = op.sources.cols, .cols = op.y.cols}), args);
}

}  // namespace packdot::cuda
