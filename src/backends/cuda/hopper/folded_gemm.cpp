#include "backends/cuda/hopper/folded_gemm.h"

#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/hopper/tensor_map.h"

namespace packdot::cuda {
namespace {

constexpr int kPiece = FoldedPlan::kPiece;

int64_t row_blocks_of(const MatmulArgs& product) {
  return ceil_div(product.weights.tile_count(), FoldedPlan::kShape.tiles());
}

/// In microseconds, for jobs of so many pieces.
double estimate_pieces(const Gpu& gpu, SchemeId id, const MatmulArgs& product, int pieces) {
  // On an H100, for 1024 columns of one piece and of two. Q4_K stands for all with more bits.
  constexpr std::array kSignRates = {5.4, 8.1};
  constexpr std::array kOtherRates = {6.2, 9.7};
  constexpr double kStart = 2.4;
  const auto& rates = id == SchemeId::Sign ? kSignRates : kOtherRates;
  const auto time_of = [&](int64_t waves, int own_pieces) {
    return static_cast<double>(waves) *
           (kStart + product.weights.cols / 1024.0 * rates[own_pieces - 1]);
  };
  const auto waves_for = [&](int64_t token_blocks) {
    return ceil_div(token_blocks * row_blocks_of(product), gpu.multiprocessors());
  };
  const int64_t all = ceil_div(product.tokens, kPiece);
  const int64_t whole = waves_for(all / pieces);
  return time_of(whole, pieces) + time_of(waves_for(ceil_div(all, pieces)) - whole, 1);
}

int choose_pieces(const Gpu& gpu, SchemeId id, const MatmulArgs& product) {
  if (const auto& preferred = gpu.preferred_shape(); preferred && preferred->splits > 0)
    return std::min(preferred->splits, FoldedPlan::kMostPieces);
  return estimate_pieces(gpu, id, product, 1) < estimate_pieces(gpu, id, product, 2) ? 1 : 2;
}

}  // namespace

bool suits_folded_gemm(const Gpu& gpu, const MatmulArgs& product) {
  const auto& preferred = gpu.preferred_shape();
  return gpu.hopper() && (!preferred || preferred->index == PreferredShape::kFolded) &&
         can_store_in_bulk(FoldedPlan::kShape, 1, product);
}

double estimate_folded_gemm(const Gpu& gpu, SchemeId id, const MatmulArgs& product) {
  return estimate_pieces(gpu, id, product, choose_pieces(gpu, id, product));
}

void launch_folded_gemm(Launcher& launcher, SchemeId id, const MatmulArgs& product, Turn turn) {
  constexpr GemmShape kShape = FoldedPlan::kShape;
  const Gpu& gpu = launcher.gpu();
  const FoldedPlan plan(id);
  const int job_tokens = choose_pieces(gpu, id, product) * kPiece;
  FoldedGemmArgs args = {{.weights = product.weights,
                          .tokens = product.tokens,
                          .splits = 1,
                          .in_bulk = true,
                          .paired = gains_by_pairs(gpu, kShape, product),
                          .turn = turn,
                          .epilogue = product.epilogue},
                         product.group_scales,
                         product.fold_factors,
                         job_tokens};
  GemmArgs& gemm = args.gemm;
  gemm.weights.weight_divisor = 1;
  if (!launcher.dry()) {
    gemm.x[0] = tensor_map({product.x.data,
                            product.x.pitch,
                            1,
                            {product.weights.cols, padded_tokens(product.tokens)},
                            {kByteGroup, gemm.paired ? kPiece / 2 : kPiece},
                            true});
    map_weights(gemm, id, plan.tile, kShape.tiles());
    map_outputs(gemm, kShape);
  }
  const int64_t jobs = row_blocks_of(product) * ceil_div(product.tokens, job_tokens);
  launcher.launch(folded_gemm_kernel(id),
                  {.blocks = std::min<int64_t>(jobs, gpu.multiprocessors()),
                   .threads = FoldedPlan::kThreads,
                   .shared_bytes = plan.shared_bytes(),
                   .cluster = gemm.paired ? 2 : 1},
                  args);
  launcher.detail("{}, {} rows x {} tokens{}", scheme_of(id).name, kShape.rows(), job_tokens,
                  gemm.paired ? ", paired" : "");
}

}  // namespace packdot::cuda
