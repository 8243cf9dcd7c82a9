// A head of 512 is too wide for a fused kernel's registers, and wide enough that writing the scores
// out costs no more than computing them. So keys and values become the weights of two products.
#include "backends/cuda/kernels/wide_attention.h"

#include <cmath>

#include "backends/cuda/matmul.h"
#include "backends/cuda/norm.h"
#include "backends/cuda/repack.h"

namespace packdot::cuda {
namespace {

/// The scores of a band of queries take this much.
constexpr int64_t kScoreBandBytes = int64_t{256} << 20;

TileArgs plan_tiles(Launcher& launcher, SchemeId id, const Tensor& x, bool transposed) {
  TiledMatrix matrix = measure_tiles({id, scheme_of(id).granule}, transposed ? x.cols : x.rows,
                                     transposed ? x.rows : x.cols);
  auto* tiles =
      launcher.take_workspace<std::byte>(int64_t{matrix.tile_count()} * matrix.tile_bytes);
  matrix.tiles = tiles;
  return {rows_of(x), transposed, id == SchemeId::BF16 ? DType::BF16 : DType::F16, matrix, tiles};
}

Grid grid_of(const TileArgs& args) {
  const int64_t vectors = int64_t{args.matrix.tile_count()} * args.matrix.tile_bytes / 16;
  return {ceil_div(vectors, TileArgs::kThreads), TileArgs::kThreads};
}

}  // namespace

void encode(Launcher& launcher, const WideAttention& op) {
  const SchemeId id = op.k.type == DType::BF16 ? SchemeId::BF16 : SchemeId::F16;
  const TileArgs keys = plan_tiles(launcher, id, op.k, false);
  const TileArgs values = plan_tiles(launcher, id, op.v, true);
  launcher.launch(tile_kernel(), grid_of(keys), keys);
  launcher.launch(tile_kernel(), grid_of(values), values);
  launcher.finish_kernels();  // a product reads its weights before it waits

  const int64_t padded = round_up(op.k.rows, WeighArgs::kRun);
  const auto threads = static_cast<int>(
      std::min<int64_t>(round_up(padded / WeighArgs::kRun, kWarp), WeighArgs::kMostThreads));
  launcher.for_each_band(
      op.q.rows, kScoreBandBytes / (4 * padded), [&](int64_t first, int64_t count) {
        const auto take = [&](DType type) -> Rows {
          const int64_t pitch = padded * size_of(type);
          return {launcher.take_workspace<std::byte>(count * pitch), pitch, type};
        };
        const Prepared q = prepare_tokens(launcher, {.x = rows_of(op.q.slice_rows(first, count)),
                                                     .rows = count,
                                                     .length = op.q.cols,
                                                     .operand = operand_of(id)});
        const WeighArgs softmax = {.scores = take(DType::F32),
                                   .keys = keys.matrix.rows,
                                   .scale = 1 / std::sqrt(static_cast<float>(op.q.cols)),
                                   .weights = take(values.type),
                                   .inverse_totals = launcher.take_workspace<float>(count)};
        const auto tokens = static_cast<int>(count);
        launch_product(launcher, id,
                       {keys.matrix, q.x, tokens, {.token_scales = q.scales, .y = softmax.scores}});
        launcher.launch(weigh_kernel(), {count, threads}, softmax);
        const Epilogue divided = {.token_scales = softmax.inverse_totals,
                                  .y = rows_of(op.y.slice_rows(first, count))};
        launch_product(launcher, id, {values.matrix, softmax.weights, tokens, divided});
      });
}

}  // namespace packdot::cuda
