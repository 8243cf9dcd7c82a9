#include "backends/cuda/kernels/residual.h"

#include "backends/cuda/elementwise.h"
#include "backends/cuda/layout.h"
#include "core/check.h"

namespace packdot::cuda {

void encode(Launcher& launcher, const NormAdd& op) {
  constexpr int kWidest = NormAddArgs::kRun * NormAddArgs::kMostThreads;
  check(op.x.cols <= kWidest, "norm_add: cuda takes rows of up to {}, not {}", kWidest, op.x.cols);
  const auto weight = [](const Norm& norm) { return NormWeight{rows_of(norm.weight), norm.eps}; };
  const int64_t threads = round_up(ceil_div(op.x.cols, NormAddArgs::kRun), kWarp);
  bool plain = op.x.cols % NormAddArgs::kRun == 0;
  for (const Tensor& input :
       {op.x, op.z, op.residual, op.norm.weight, op.x_norm.weight, op.z_norm.weight}) {
    plain &= !input || (input.type == DType::F32 && rows_of(input).aligned());
  }
  launcher.launch(norm_add_kernel(static_cast<bool>(op.z), plain),
                  {op.x.rows, static_cast<int>(threads)},
                  {.x = rows_of(op.x),
                   .z = rows_of(op.z),
                   .norm = weight(op.norm),
                   .x_norm = weight(op.x_norm),
                   .z_norm = weight(op.z_norm),
                   .residual = rows_of(op.residual),
                   .y = rows_of(op.y),
                   .cols = static_cast<int>(op.x.cols),
                   .scale = op.scale});
}

void encode(Launcher& launcher, const MixStreams& op) {
  launcher.launch(mix_streams_kernel(), quad_grid(op.y),
                  {{.x = rows_of(op.x),
                    .y = rows_of(op.y),
                    .rows = op.y.rows,
                    .cols = op.y.cols,
                    .z = rows_of(op.gates)},
                   static_cast<int>(op.x.cols / op.y.cols)});
}

void encode(Launcher& launcher, const AddToStreams& op) {
  const int64_t streams = op.y.cols / op.x.cols;
  launcher.launch(add_to_streams_kernel(),
                  quad_grid({.rows = op.x.rows * streams, .cols = op.x.cols}),
                  {{.x = rows_of(op.x),
                    .y = rows_of(op.y),
                    .rows = op.x.rows,
                    .cols = op.x.cols,
                    .a = op.scale,
                    .z = rows_of(op.gates)},
                   static_cast<int>(streams),
                   rows_of(op.residual)});
}

void encode(Launcher& launcher, const MatchStreams& op) {
  launcher.launch(match_streams_kernel(), {op.y.rows * op.y.cols, kElementwiseThreads},
                  {{.x = rows_of(op.x),
                    .y = rows_of(op.y),
                    .rows = op.x.rows,
                    .cols = op.x.cols / op.y.cols,
                    .z = rows_of(op.z)},
                   static_cast<int>(op.y.cols)});
}

}  // namespace packdot::cuda
