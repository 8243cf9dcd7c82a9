#include <algorithm>

#include "backends/webgpu/linear.h"
#include "ops/op.h"

namespace packdot::webgpu {

void encode(Recorder& recorder, const GroupNormFactors& op) {
  constexpr int64_t kStripPixels = 256;
  const std::vector<Run> runs = recorder.runs(op.x.rows, {op.x});
  int64_t strips = 0;
  for (const Run& run : runs) strips += ceil_div(run.count, kStripPixels);
  // For each strip: the means of its channels, their squared deviations, and its pixels.
  const Tensor moments = recorder.scratch(Scratch::kFirst, DType::F32, strips, 2 * op.x.cols + 1);

  Run own = {0, 0};
  for (const Run& run : runs) {
    own = {own.first + own.count, ceil_div(run.count, kStripPixels)};
    recorder.dispatch_threads(Kernel("strip_moments", 128)
                                  .reads("x", run.rows(op.x))
                                  .writes("moments", own.rows(moments))
                                  .define("STRIP", kStripPixels),
                              own.count * op.x.cols);
  }
  recorder.dispatch(Kernel("group_norm_factors", 256)
                        .reads("moments", moments)
                        .reads("weight", op.weight)
                        .reads("bias", op.bias)
                        .writes("y", op.y)
                        .pass("groups", op.groups)
                        .pass("pixels", static_cast<float>(op.x.rows))
                        .pass("eps", op.eps),
                    op.groups);
}

void encode(Recorder& recorder, const Convolution& op) {
  const ConvolutionShape shape(op);
  const QuadWeights& weights = weights_of(op.weights.data().segments.front());
  // A run of y's lines also reads the line of x before it and the one after.
  const int64_t lines =
      std::max<int64_t>(std::min(recorder.rows_that_fit({op.y, op.residual}) / shape.width,
                                 recorder.rows_that_fit({op.x}) / op.width - 2),
                        1);
  for (int64_t line = 0; line < shape.height; line += lines) {
    const int64_t end = std::min(line + lines, shape.height);
    const Run run = {line * shape.width, (end - line) * shape.width};
    const int64_t first_source = shape.source(std::max<int64_t>(line - 1, 0), 0);
    const int64_t last_source = shape.source(std::min(end, shape.height - 1), shape.width - 1);
    for (const Piece& piece : weights.pieces) {
      Kernel kernel("convolution", kTileThreads);
      weights.bind(kernel, piece);
      kernel.reads("x", op.x.slice_rows(first_source, last_source + 1 - first_source))
          .reads("factors", op.factors)
          .reads("bias", op.bias)
          .reads("gate", {})
          .reads("residual", run.rows(op.residual))
          .writes("y", run.rows(op.y))
          .define("SWIGLU", false)
          .define("SILU", op.silu)
          .define("SIDE", shape.side)
          .define("ZOOM", shape.zoom)
          .define("CHANNELS", op.x.cols)
          .define("WHOLE_FOURS", op.x.cols % 4 == 0)
          .pass("width", shape.width)
          .pass("height", shape.height)
          .pass("first_line", line)
          .pass("first_source", first_source);
      dispatch_tiles(recorder, std::move(kernel), run.count, weights.shape, piece);
    }
  }
}

}  // namespace packdot::webgpu
