#include "backends/cuda/elementwise.h"

#include "ops/op.h"

namespace packdot::cuda {

void encode(Launcher& launcher, const SwiGlu& op) {
  launcher.launch(swiglu_kernel(), quad_grid(op.y),
                  {.x = rows_of(op.x),
                   .y = rows_of(op.y),
                   .rows = op.y.rows,
                   .cols = op.y.cols,
                   .z = rows_of(ups_of(op)),
                   .activation = op.activation});
}

void encode(Launcher& launcher, const SoftCap& op) {
  launcher.launch(
      soft_cap_kernel(), quad_grid(op.y),
      {.x = rows_of(op.x), .y = rows_of(op.y), .rows = op.y.rows, .cols = op.y.cols, .a = op.cap});
}

void encode(Launcher& launcher, const SigmoidGate& op) {
  launcher.launch(sigmoid_gate_kernel(), quad_grid(op.y),
                  {.x = rows_of(op.x),
                   .y = rows_of(op.y),
                   .rows = op.y.rows,
                   .cols = op.y.cols,
                   .z = rows_of(op.gate)});
}

void encode(Launcher& launcher, const GatherRows& op) {
  launcher.launch(gather_kernel(), quad_grid(op.y),
                  {.x = rows_of(op.x),
                   .y = rows_of(op.y),
                   .rows = op.y.rows,
                   .cols = op.y.cols,
                   .indices = op.indices.row<int32_t>(0),
                   .x_rows = op.x.rows});
}

void encode(Launcher& launcher, const GatherCols& op) {
  launcher.launch(gather_cols_kernel(), quad_grid(op.y),
                  {.map = {rows_of(op.x), rows_of(op.y), op.y.rows, op.y.cols},
                   .x_cols = op.x.cols,
                   .columns = rows_of(op.columns),
                   .order_count = op.columns.rows,
                   .orders = rows_of(op.orders),
                   .each = op.orders ? op.orders.cols : 1});
}

void encode(Launcher& launcher, const WeightedSum& op) {
  launcher.launch(weighted_sum_kernel(), quad_grid(op.y),
                  {.x = rows_of(op.x),
                   .y = rows_of(op.y),
                   .rows = op.y.rows,
                   .cols = op.y.cols,
                   .a = op.a,
                   .z = rows_of(op.z),
                   .b = op.b});
}

}  // namespace packdot::cuda
