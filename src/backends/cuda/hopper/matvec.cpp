#include "backends/cuda/hopper/matvec.h"

#include "backends/cuda/kernels/shards.h"

namespace packdot::cuda {
namespace {

struct MatvecChoice {
  size_t index;
  int shared_bytes;
  int stages;
};

std::optional<MatvecChoice> choose_matvec(const Gpu& gpu, SchemeId id, const TiledMatrix& weights,
                                          int tokens) {
  const size_t index = std::ranges::lower_bound(kMatvecTokens, tokens) - kMatvecTokens.begin();
  if (index == kMatvecTokens.size() || weights.cols % kSlab != 0) return std::nullopt;
  const MatvecPlan plan(scheme_of(id), kMatvecTokens[index]);
  // A long product needs enough bytes on their way to cover the latency of memory. A short one
  // gains more by starting beside the kernel before it, which with many tokens only gemm can do.
  const bool is_long = weights.tile_count() >= 8 * gpu.multiprocessors();
  const int least_ring_bytes = (is_long ? 40 : 32) * 1024;
  for (const int shared_bytes : {kHalfSharedBytes, kWholeSharedBytes}) {
    const int stages = plan.stages(shared_bytes, tokens, weights.cols);
    if (stages > 1 && stages * plan.stage.bytes() >= least_ring_bytes)
      return {{index, shared_bytes, stages}};
    if (!is_long && plan.tokens == kMatvecTokens.back()) break;
  }
  return std::nullopt;
}

}  // namespace

bool suits_hopper_matvec(const Gpu& gpu, SchemeId id, const TiledMatrix& weights, int tokens) {
  return gpu.hopper() && choose_matvec(gpu, id, weights, tokens);
}

void launch_hopper_matvec(Launcher& launcher, SchemeId id, MatvecArgs args) {
  const Gpu& gpu = launcher.gpu();
  const auto [index, shared_bytes, stages] =
      choose_matvec(gpu, id, args.weights, args.tokens).value();
  args.stages = stages;
  launcher.launch(kernels_of<MatvecKernels>(id).matvec[index],
                  {.blocks = std::min(args.weights.tile_count(), gpu.multiprocessors()),
                   .threads = MatvecPlan(scheme_of(id), kMatvecTokens[index]).threads(),
                   .shared_bytes = shared_bytes,
                   .spread = shared_bytes == kHalfSharedBytes},
                  args);
  launcher.detail("{}, {} tokens, {} stages", scheme_of(id).name, kMatvecTokens[index], stages);
}

}  // namespace packdot::cuda
