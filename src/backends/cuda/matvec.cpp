#include "backends/cuda/matvec.h"

#include <limits>

#include "backends/cuda/hopper/matvec.h"
#include "backends/cuda/kernels/shards.h"
#include "backends/cuda/repack.h"

namespace packdot::cuda {
namespace {

struct RangeChoice {
  bool integers;
  int64_t blocks;
  int shared_bytes;
  int stages;
};

std::optional<RangeChoice> choose_range_matvec(const Gpu& gpu, SchemeId id,
                                               const TiledMatrix& weights, int tokens) {
  // With few multiprocessors, the sums of a block's share of an output head would not fit.
  constexpr int64_t kMostSums = 128;
  const bool integers =
      RangePlan::has_integers(id) && weights.cols % RangePlan(id, true).unit.cols == 0;
  if (tokens > RangePlan::kTokens || weights.cols % kSlab != 0 || (gpu.hopper() && !integers))
    return std::nullopt;
  const int64_t all = weights.tile_count();
  const int64_t waves =
      gpu.hopper() ? 1 : ceil_div(all * tokens, kMostSums * gpu.multiprocessors());
  const int64_t blocks = std::min(all, waves * gpu.multiprocessors());
  if (blocks * all > std::numeric_limits<int>::max()) return std::nullopt;

  const RangePlan plan(id, integers);
  const int taken = plan.tokens_at(0) + tokens * plan.token_pitch(weights.cols) +
                    RangePlan::sums_bytes(static_cast<int>(ceil_div(all, blocks)), tokens);
  // Half a multiprocessor leaves room for the next kernel to start in.
  const int most = gpu.most_shared_bytes();
  for (const int shared_bytes : {std::min(kHalfSharedBytes, most), most}) {
    const int stages = (shared_bytes - taken) / (RangePlan::kWarps * plan.unit.bytes());
    if (stages >= 2)
      return {
          {integers, blocks, shared_bytes,
           std::min(stages, gpu.hopper() ? RangePlan::kMostStages : RangePlan::kMostAsyncStages)}};
  }
  return std::nullopt;
}

Lookahead look_ahead(const Gpu& gpu, const TiledMatrix& next, int64_t warps) {
  // What an H100's memory gives a multiprocessor between two kernels.
  constexpr int64_t kIdleBytes = 48 << 10;
  const int64_t pitch = next.bytes() / warps / Lookahead::kLine * Lookahead::kLine;
  const int64_t all = std::min<int64_t>(kIdleBytes * gpu.multiprocessors(), gpu.l2_bytes() / 4);
  return {next.tiles, pitch, static_cast<int>(std::min(all / warps, pitch))};
}

}  // namespace

bool suits_matvec(const Gpu& gpu, SchemeId id, const TiledMatrix& weights, int tokens) {
  const auto& preferred = gpu.preferred_shape();
  if (preferred && preferred->index != PreferredShape::kMatvec) return false;
  return choose_range_matvec(gpu, id, weights, tokens) ||
         suits_hopper_matvec(gpu, id, weights, tokens);
}

void launch_matvec(Launcher& launcher, SchemeId id, const MatmulArgs& product, Turn turn,
                   const Norm& norm, const MatrixSegment* next) {
  const Gpu& gpu = launcher.gpu();
  MatvecArgs args = {.weights = product.weights,
                     .x = product.x,
                     .norm = reinterpret_cast<const float*>(rows_of(norm.weight).data),
                     .eps = norm.eps,
                     .tokens = product.tokens,
                     .turn = turn,
                     .epilogue = product.epilogue};
  const auto choice = choose_range_matvec(gpu, id, args.weights, args.tokens);
  if (!choice) return launch_hopper_matvec(launcher, id, args);

  args.stages = choice->stages;
  if (choice->integers) args.weights.weight_divisor = 1;
  Grid grid = {.blocks = choice->blocks,
               .threads = RangePlan::kWarps * kWarp,
               .shared_bytes = choice->shared_bytes,
               .spread = gpu.hopper() && choice->shared_bytes == kHalfSharedBytes};
  if (gpu.hopper()) {
    launcher.launch(hopper_integer_matvec_kernel(id), grid, args);
  } else {
    const SchemeKernels kernels = kernels_of<SchemeKernels>(id);
    grid.streamed = {args.weights.tiles, static_cast<size_t>(args.weights.bytes())};
    if (next != nullptr)
      args.ahead = look_ahead(gpu, tiled(*next), grid.blocks * RangePlan::kWarps);
    launcher.launch(choice->integers ? kernels.integer_matvec : kernels.range_matvec, grid, args);
  }
  launcher.detail("{}, {} tokens, {} stages", scheme_of(id).name, RangePlan::kTokens, args.stages);
}

}  // namespace packdot::cuda
