#include "backends/cuda/kernels/elementwise.h"

#include "backends/cuda/encoder.h"

namespace packdot::cuda {
namespace {

Grid quad_grid(const Tensor& y) {
  return {ceil_div(y.rows * ceil_div(y.cols, 4), kElementwiseThreads), kElementwiseThreads};
}

}  // namespace

void encode(Encoder& encoder, const RmsNorm& op) {
  const int64_t length = op.norm.weight.cols;
  const NormArgs args{.x = rows_of(op.x),
                      .y = rows_of(op.y),
                      .length = length,
                      .padded_length = length,
                      .vectors_per_row = op.x.cols / length,
                      .weight = rows_of(op.norm.weight),
                      .eps = op.norm.eps};
  encoder.launch(norm_kernel(), {op.x.rows * args.vectors_per_row, args.threads()}, args);
}

void encode(Encoder& encoder, const SwiGlu& op) {
  encoder.launch(swiglu_kernel(), quad_grid(op.y),
                 {.x = rows_of(op.x), .y = rows_of(op.y), .rows = op.y.rows, .cols = op.y.cols});
}

void encode(Encoder& encoder, const GatherRows& op) {
  encoder.launch(gather_kernel(), quad_grid(op.y),
                 {.x = rows_of(op.x),
                  .y = rows_of(op.y),
                  .rows = op.y.rows,
                  .cols = op.y.cols,
                  .indices = op.indices.row<int32_t>(0),
                  .x_rows = op.x.rows});
}

}  // namespace packdot::cuda
