#include "backends/cuda/kernels/picture.h"

#include <bit>

#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/matmul.h"
#include "backends/cuda/norm.h"
#include "backends/cuda/repack.h"
#include "ops/op.h"

namespace packdot::cuda {
namespace {

/// Windows that are written out take this much at a time.
constexpr int64_t kBandBytes = int64_t{256} << 20;

/// Makes about `blocks` for each multiprocessor.
ChannelTiling tiling_of(const Gpu& gpu, int64_t rows, int64_t channels, int64_t blocks) {
  const int64_t runs = ceil_div(channels, ChannelTiling::kRun);
  const auto lanes = std::min<int64_t>(kWarp, std::bit_ceil(static_cast<uint32_t>(runs)));
  const int64_t columns = ceil_div(runs, lanes);
  const int64_t band = round_up(ceil_div(rows * columns, blocks * gpu.multiprocessors()),
                                ChannelTiling::kThreads / lanes * ChannelTiling::kBatch);
  return {static_cast<int>(rows), static_cast<int>(channels), static_cast<int>(lanes),
          static_cast<int>(columns), static_cast<int>(band)};
}

Grid grid_of(const ChannelTiling& tiling) {
  return {int64_t{tiling.bands()} * tiling.columns, ChannelTiling::kThreads};
}

/// `count` pixels of u, or with a side of 3 their windows.
Rows activated(Launcher& launcher, const Convolution& op, int side, DType type, int64_t first,
               int64_t count) {
  const Rows x = rows_of(op.x);
  if (side == 1 && !op.factors && !op.silu && !op.upsample && x.type == type && x.aligned()) {
    return rows_of(op.x.slice_rows(first, count));
  }
  const ConvolutionShape shape(op);
  const int64_t taps = int64_t{side} * side;
  const int64_t pitch = round_up(taps * op.x.cols, ChannelTiling::kRun) * size_of(type);
  const ActivateArgs args = {.x = x,
                             .tiling = tiling_of(launcher.gpu(), count * taps, op.x.cols, 32),
                             .factors = rows_of(op.factors),
                             .silu = op.silu,
                             .upsample = op.upsample,
                             .width = static_cast<int>(shape.width),
                             .height = static_cast<int>(shape.height),
                             .first_pixel = static_cast<int>(first),
                             .y = {launcher.take_workspace<std::byte>(count * pitch), pitch, type}};
  launcher.launch(activate_kernel(side), grid_of(args.tiling), args);
  return args.y;
}

}  // namespace

void encode(Launcher& launcher, const GroupNormFactors& op) {
  check_tokens("group_norm_factors", std::max(op.x.rows, op.x.cols));
  const ChannelTiling tiling = tiling_of(launcher.gpu(), op.x.rows, op.x.cols, 4);
  const GroupNormArgs args = {
      .x = rows_of(op.x),
      .tiling = tiling,
      .moments = launcher.take_workspace<Moments>(tiling.bands() * op.x.cols),
      .group_channels = tiling.channels / op.groups,
      .weight = rows_of(op.weight),
      .bias = rows_of(op.bias),
      .eps = op.eps,
      .y = rows_of(op.y)};
  launcher.launch(moments_kernel(), grid_of(tiling), args);
  launcher.launch(factors_kernel(), {op.groups, ChannelTiling::kThreads}, args);
}

/// A product whose tokens are the windows around the pixels. Unless Hopper's copy engine gathers
/// them, they are written out, a band of pixels at a time.
void encode(Launcher& launcher, const Convolution& op) {
  check_tokens("convolution", op.y.rows);
  const ConvolutionShape shape(op);
  const MatrixSegment& segment = op.weights.data().segments.front();
  const SchemeId id = segment.layout.scheme;
  const TiledMatrix& weights = tiled(segment);
  const auto product = [&](const Prepared& tokens, int64_t first, int64_t count) -> MatmulArgs {
    const Tensor residual = op.residual ? op.residual.slice_rows(first, count) : Tensor{};
    return {weights, tokens.x, static_cast<int>(count),
            adding({tokens.scales, rows_of(op.bias)}, residual, op.y.slice_rows(first, count))};
  };

  if (shape.side == 3 && suits_windows(launcher.gpu(), id, weights, op.y.rows)) {
    const Rows u = activated(launcher, op, 1, DType::BF16, 0, op.y.rows);
    return launch_windows(launcher, product({.x = u}, 0, op.y.rows), static_cast<int>(shape.width));
  }
  const DType type = op.weights.preferred_input();
  const int64_t band = ceil_div(kBandBytes, round_up(weights.cols, 8) * size_of(type));
  launcher.for_each_band(op.y.rows, band, [&](int64_t first, int64_t count) {
    const NormArgs windows = {.x = activated(launcher, op, shape.side, type, first, count),
                              .rows = count,
                              .length = weights.cols,
                              .operand = operand_of(id)};
    launch_product(launcher, id, product(prepare_tokens(launcher, windows), first, count));
  });
}

}  // namespace packdot::cuda
