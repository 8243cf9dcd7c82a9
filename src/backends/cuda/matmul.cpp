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

constexpr bool every_product_has_a_shape(int shared_bytes) {
  return std::ranges::all_of(kSchemes, [&](const Scheme& scheme) {
    return std::ranges::any_of(kBlockShapes, [&](const BlockShape& shape) {
      return Pipeline(scheme, shape).shared_bytes(shape.tokens) <= shared_bytes;
    });
  });
}
static_assert(every_product_has_a_shape(99 * 1024), "sm_86 and sm_89 have no more shared memory");

/// The shape with the least estimated time on the busiest multiprocessor.
size_t choose_shape(const Gpu& gpu, const Scheme& scheme, const MatmulArgs& args) {
  // A multiprocessor's cycles for 16 columns, fitted to Q4_K on an H100: to fetch and decode a
  // tile, to multiply it by 8 tokens, and to fetch a token's activations.
  constexpr double kDecode = 10.5;
  constexpr double kMultiply = 1.8;
  constexpr double kFetch = 1.0;
  size_t best = 0;
  double least = std::numeric_limits<double>::infinity();
  for (size_t index = 0; index < kBlockShapes.size(); ++index) {
    const BlockShape& shape = kBlockShapes[index];
    if (shape.tokens < args.runs.tokens) continue;
    if (Pipeline(scheme, shape).shared_bytes(args.tokens) > gpu.most_shared_bytes()) continue;
    if (gpu.preferred_shape() && gpu.preferred_shape()->index == index) return index;
    const double block = shape.tiles() * (kDecode + kMultiply * shape.tokens / 8) +
                         kFetch * std::min(args.tokens, shape.tokens);
    const int64_t waves = ceil_div(count_blocks(shape, args), gpu.multiprocessors());
    if (const double time = block * static_cast<double>(waves); time < least) {
      least = time;
      best = index;
    }
  }
  return best;
}

}  // namespace

void launch_matmul(Launcher& launcher, SchemeId id, const MatmulArgs& args) {
  const size_t index = choose_shape(launcher.gpu(), scheme_of(id), args);
  const BlockShape& shape = kBlockShapes[index];
  launcher.launch(kernels_of<SchemeKernels>(id).matmul[index],
                  {count_blocks(shape, args), shape.threads(),
                   Pipeline(scheme_of(id), shape).shared_bytes(args.tokens)},
                  args);
  launcher.detail("{}, {} rows x {} tokens", scheme_of(id).name, shape.rows(), shape.tokens);
}

int longest_matmul_run(const Gpu& gpu, SchemeId id) {
  int longest = 0;
  for (const BlockShape& shape : kBlockShapes) {
    if (Pipeline(scheme_of(id), shape).shared_bytes(shape.tokens) > gpu.most_shared_bytes())
      continue;
    longest = std::max(longest, shape.tokens);
  }
  return longest;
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
