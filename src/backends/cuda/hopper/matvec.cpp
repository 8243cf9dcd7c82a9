#include "backends/cuda/hopper/matvec.h"

#include "backends/cuda/kernels/hopper/integer_matvec.h"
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

std::optional<MatvecChoice> choose_integer_matvec(const Gpu& gpu, SchemeId id,
                                                  const TiledMatrix& weights, int tokens) {
  using Plan = IntegerMatvecPlan;
  if (!Plan::serves(id) || tokens > Plan::kTokens) return std::nullopt;
  const Plan plan(id);
  const int64_t tiles = ceil_div(weights.tile_count(), gpu.multiprocessors());
  if (weights.cols % plan.unit_cols != 0 || tiles > kWholeSharedBytes) return std::nullopt;
  const int taken = Plan::tokens_at(0) + tokens * plan.token_pitch(weights.cols) +
                    Plan::sums_bytes(static_cast<int>(tiles), tokens);
  for (const int shared_bytes : {kHalfSharedBytes, kWholeSharedBytes}) {
    const int stages = (shared_bytes - taken) / (Plan::kWarps * Plan::kUnitBytes);
    if (stages >= 2) return {{0, shared_bytes, std::min(stages, Plan::kMostStages)}};
  }
  return std::nullopt;
}

}  // namespace

bool suits_matvec(const Gpu& gpu, SchemeId id, const TiledMatrix& weights, int tokens) {
  const auto& preferred = gpu.preferred_shape();
  if (!gpu.hopper() || (preferred && preferred->index != PreferredShape::kMatvec)) return false;
  return choose_integer_matvec(gpu, id, weights, tokens) || choose_matvec(gpu, id, weights, tokens);
}

void launch_matvec(Launcher& launcher, SchemeId id, const MatmulArgs& product, Turn turn,
                   const Norm& norm) {
  const auto& [weights, x, tokens, epilogue, runs] = product;
  const Gpu& gpu = launcher.gpu();
  const auto integers = choose_integer_matvec(gpu, id, weights, tokens);
  const auto [index, shared_bytes, stages] =
      integers ? *integers : choose_matvec(gpu, id, weights, tokens).value();
  const auto* norm_weight = reinterpret_cast<const float*>(rows_of(norm.weight).data);
  MatvecArgs args = {weights, x, norm_weight, norm.eps, tokens, stages, turn, epilogue};
  if (integers) args.weights.weight_divisor = 1;
  launcher.launch(
      integers ? integer_matvec_kernel(id) : kernels_of<MatvecKernels>(id).matvec[index],
      {.blocks = std::min(weights.tile_count(), gpu.multiprocessors()),
       .threads = integers ? IntegerMatvecPlan::kWarps * kWarp
                           : MatvecPlan(scheme_of(id), kMatvecTokens[index]).threads(),
       .shared_bytes = shared_bytes,
       .spread = shared_bytes == kHalfSharedBytes},
      args);
  launcher.detail("{}, {} tokens, {} stages", scheme_of(id).name, kMatvecTokens[index], stages);
}

}  // namespace packdot::cuda
