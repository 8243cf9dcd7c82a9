#include "backends/cuda/matmul.h"

#include <limits>

#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/kernels/shards.h"
#include "ops/operands.h"

namespace packdot::cuda {
namespace {

int64_t count_blocks(const BlockShape& shape, const MatmulArgs& args) {
  return ceil_div(args.weights.tile_count(), shape.tiles()) *
         (args.runs.most > 0 ? args.runs.most : ceil_div(args.tokens, shape.tokens));
}

struct ShapeChoice {
  size_t index = 0;
  double cycles = std::numeric_limits<double>::infinity();  ///< for each 16 columns
};

/// A multiprocessor's cycles for 16 columns: to fetch and decode a tile, to multiply it by 8
/// tokens, and to fetch a token's activations.
struct Costs {
  double decode;
  double multiply;
  double fetch;
};

/// Fitted to Q4_K on an H100, but for the GeForce cards' rates, which are the published ones.
Costs costs_of(const Gpu& gpu, bool bytes) {
  if (bytes) return {9, gpu.has_slow_float_sums() ? 2.2 : 1.25, 0.85};
  return {8.5, gpu.has_slow_float_sums() ? 8 : 2.1, 0.8};
}

/// The shape with the least estimated time on the busiest multiprocessor.
ShapeChoice choose_shape(const Gpu& gpu, SchemeId id, const MatmulArgs& args, bool bytes) {
  const std::span<const BlockShape> shapes =
      bytes ? std::span<const BlockShape>(kByteShapes) : kBlockShapes;
  const auto [decode, multiply, fetch] = costs_of(gpu, bytes);
  const auto& preferred = gpu.preferred_shape();
  ShapeChoice best;
  for (size_t index = 0; index < shapes.size(); ++index) {
    const BlockShape shape = Pipeline(scheme_of(id), shapes[index]).shape;
    if (shape.tokens < args.runs.tokens) continue;
    if (preferred && (bytes ? preferred->splits - size_t{1} : preferred->index) == index)
      return {index, 0};
    const double block = shape.tiles() * (decode + multiply * shape.tokens / 8) +
                         fetch * std::min(args.tokens, shape.tokens);
    const int64_t waves = ceil_div(count_blocks(shape, args), gpu.multiprocessors());
    if (const double cycles = block * static_cast<double>(waves); cycles < best.cycles)
      best = {index, cycles};
  }
  return best;
}

}  // namespace

void launch_matmul(Launcher& launcher, SchemeId id, const MatmulArgs& product, bool bytes) {
  const size_t index = choose_shape(launcher.gpu(), id, product, bytes).index;
  const Pipeline pipeline(scheme_of(id), bytes ? kByteShapes[index] : kBlockShapes[index]);
  const BlockShape& shape = pipeline.shape;
  const SchemeKernels kernels = kernels_of<SchemeKernels>(id);
  MatmulArgs args = product;
  if (bytes) args.weights.weight_divisor = 1;
  launcher.launch(bytes ? kernels.byte_matmul[index] : kernels.matmul[index],
                  {count_blocks(shape, args), shape.threads(), pipeline.shared_bytes()}, args);
  launcher.detail("{}, {} rows x {} tokens", scheme_of(id).name, shape.rows(), shape.tokens);
}

double estimate_matmul(const Gpu& gpu, SchemeId id, const MatmulArgs& args, bool bytes) {
  constexpr double kCyclesAMicrosecond = 1750;
  return choose_shape(gpu, id, args, bytes).cycles * args.weights.cols / 16 / kCyclesAMicrosecond;
}

void launch_product(Launcher& launcher, SchemeId id, const MatmulArgs& args) {
  if (suits_gemm(launcher.gpu(), id, args.weights))
    return launch_gemm(launcher, id, args, Turn::Alone);
  launch_matmul(launcher, id, args);
}

Epilogue adding(Epilogue epilogue, const Tensor& residual, const Tensor& y) {
  epilogue.y = rows_of(y);
  epilogue.adds = y.type == DType::F32 && same_view(residual, y);
  if (!epilogue.adds) epilogue.residual = rows_of(residual);
  return epilogue;
}

}  // namespace packdot::cuda
