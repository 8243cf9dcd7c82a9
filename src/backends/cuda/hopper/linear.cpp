#include "backends/cuda/hopper/linear.h"

#include <limits>

#include "backends/cuda/hopper/tensor_map.h"
#include "backends/cuda/kernels/shards.h"

namespace packdot::cuda {
namespace {

struct GemmChoice {
  size_t shape = 0;
  int splits = 1;
};

int64_t count_jobs(const GemmShape& shape, const MatmulArgs& product) {
  return ceil_div(product.weights.tile_count(), shape.tiles()) *
         ceil_div(product.tokens, shape.tokens);
}

bool can_store_in_bulk(const GemmShape& shape, int splits, const MatmulArgs& product) {
  const Epilogue& e = product.epilogue;
  const bool aligned = e.y.aligned() && product.weights.rows % 2 == 0 &&
                       product.weights.half_rows() * size_of(e.y.type) % 16 == 0;
  return shape.stores_in_bulk() && splits == 1 && aligned && !e.residual;
}

/// The microseconds that a shape takes, fitted to Q4_K on an H100.
struct GemmCost {
  double alone;     ///< for 1024 columns, with the multiprocessor to itself
  double together;  ///< the same for two blocks on one
  double start;     ///< for a block
  double exchange;  ///< for each output that a thread sends or writes
};

constexpr std::array<GemmCost, kGemmShapes.size()> kGemmCosts = {{
    {3.1, 4.6, 1.5, 0.1},
    {3.3, 5.4, 1.5, 0.1},
    {3.9, 7.2, 1.5, 0.1},
    {5.2, 0, 2.5, 0.1},
    {10.6, 0, 3, 0.1},
    {9.0, 0, 4, 0.1},
}};

double estimate(const Gpu& gpu, size_t index, int splits, const MatmulArgs& product) {
  const GemmShape& shape = kGemmShapes[index];
  const GemmCost& cost = kGemmCosts[index];
  const double length = product.weights.cols / 1024.0 / splits;
  const double outputs = std::min(product.tokens, shape.tokens) * shape.warp_tiles / 2.0;
  const double fixed =
      cost.start + (can_store_in_bulk(shape, splits, product) ? 0 : cost.exchange * outputs);
  const int64_t jobs = count_jobs(shape, product);
  const int64_t spread = gpu.resident_clusters(splits, 1);
  const int64_t most = gpu.resident_clusters(splits, shape.resident);
  const auto wave = [&](int64_t count) {
    return fixed + length * (count > spread ? cost.together : cost.alone);
  };
  const int64_t full_waves = (jobs - 1) / most;
  return static_cast<double>(full_waves) * wave(most) + wave(jobs - full_waves * most);
}

GemmChoice choose_gemm(const Gpu& gpu, SchemeId id, const MatmulArgs& product) {
  const PreferredShape preferred = gpu.preferred_shape().value_or(PreferredShape{});
  GemmChoice best;
  double least = std::numeric_limits<double>::infinity();
  for (size_t index = 0; index < kGemmShapes.size(); ++index) {
    const bool asked = preferred.index == PreferredShape::kMatvec + 1 + index;
    if (preferred.index > PreferredShape::kMatvec && !asked) continue;
    const GemmPlan plan(id, kGemmShapes[index]);
    const int64_t stages = ceil_div(product.weights.cols, plan.tile.cols);
    for (int splits = 1; splits <= std::min<int64_t>(stages, kMostClusterBlocks); ++splits) {
      if (plan.shape.inbox_bytes(splits) > plan.scales_at()) continue;
      if (gpu.resident_clusters(splits, 1) == 0) break;
      if (splits == preferred.splits) return {index, splits};
      if (const double time = estimate(gpu, index, splits, product); time < least) {
        least = time;
        best = {index, splits};
      }
    }
  }
  return best;
}

void map_inputs(GemmArgs& args, SchemeId id, const GemmPlan& plan, const Rows& x) {
  const TiledMatrix& w = args.weights;
  const int element = kPanelBytes / plan.panel_cols;
  args.x = tensor_map({x.data,
                       x.pitch,
                       element,
                       {round_up(w.cols, 16 / element), args.tokens},
                       {plan.panel_cols, plan.shape.tokens},
                       true});
  const auto map_run = [&](int first, int end, int staged) -> CUtensorMap {
    if (first == end) return {};
    return tensor_map({w.tiles + first,
                       w.tile_bytes,
                       8,
                       {(end - first) / 8, w.tile_count()},
                       {staged / 8, plan.shape.tiles()}});
  };
  const int groups = std::max(plan.tile.cols >> w.group_shift, 1);
  args.codes = map_run(0, w.groups_at, plan.tile.code_bytes);
  args.groups =
      map_run(w.groups_at, w.supers_at, groups * geometry_of(scheme_of(id)).group_bytes());
  args.supers = map_run(w.supers_at, w.tile_bytes, plan.tile.super_bytes);
}

void map_outputs(GemmArgs& args, const GemmShape& shape) {
  const Rows& y = args.epilogue.y;
  const auto element = static_cast<int>(size_of(y.type));
  const int64_t rows = args.weights.half_rows();
  for (int half = 0; half < (args.epilogue.swiglu ? 1 : 2); ++half) {
    args.y[half] = tensor_map({y.data + half * rows * element,
                               y.pitch,
                               element,
                               {rows, args.tokens},
                               {kBoxRows, shape.chunk_tokens()},
                               true});
  }
}

}  // namespace

bool suits_matvec(const Gpu& gpu, SchemeId id, const TiledMatrix& weights, int tokens) {
  // With less on its way, a multiprocessor cannot cover the latency of memory.
  constexpr int kLeastRingBytes = 40 * 1024;
  const auto& preferred = gpu.preferred_shape();
  if (!gpu.hopper() || (preferred && preferred->index != PreferredShape::kMatvec)) return false;
  const MatvecPlan plan(scheme_of(id));
  return tokens <= MatvecPlan::kTokens && weights.cols % kSlab == 0 &&
         plan.stages(tokens, weights.cols) * plan.stage.bytes() >= kLeastRingBytes;
}

void launch_matvec(Encoder& encoder, SchemeId id, const MatmulArgs& product, Turn turn,
                   const Norm& norm) {
  const auto& [weights, x, tokens, epilogue] = product;
  const MatvecPlan plan(scheme_of(id));
  const int stages = plan.stages(tokens, weights.cols);
  const auto* norm_weight = reinterpret_cast<const float*>(rows_of(norm.weight).data);
  encoder.launch(kernels_of<HopperKernels>(id).matvec,
                 {.blocks = std::min(weights.tile_count(), encoder.gpu().multiprocessors()),
                  .threads = plan.threads(),
                  .spread = true},
                 {weights, x, norm_weight, norm.eps, tokens, stages, turn, epilogue});
  encoder.detail("{}", scheme_of(id).name);
}

bool suits_gemm(const Gpu& gpu, SchemeId id, const TiledMatrix& weights) {
  constexpr int kMostInt8Cols = std::numeric_limits<int32_t>::max() / (127 * 128);
  const auto& preferred = gpu.preferred_shape();
  if (!gpu.hopper() || (preferred && preferred->index < PreferredShape::kMatvec)) return false;
  return has_gemm(id) && (gemm_operand_of(id) != Operand::Bytes || weights.cols <= kMostInt8Cols);
}

void launch_gemm(Encoder& encoder, SchemeId id, const MatmulArgs& product, Turn turn) {
  const int multiprocessors = encoder.gpu().multiprocessors();
  const auto [index, splits] = choose_gemm(encoder.gpu(), id, product);
  const GemmPlan plan(id, kGemmShapes[index]);
  const GemmShape& shape = plan.shape;
  GemmArgs args{.weights = product.weights,
                .tokens = product.tokens,
                .splits = splits,
                .in_bulk = can_store_in_bulk(shape, splits, product),
                .turn = turn,
                .epilogue = product.epilogue};
  if (!encoder.dry()) map_inputs(args, id, plan, product.x);
  if (!encoder.dry() && args.in_bulk) map_outputs(args, shape);
  const int64_t jobs = count_jobs(shape, product);
  const int64_t blocks = args.in_bulk ? std::min<int64_t>(jobs, multiprocessors) : jobs * splits;
  encoder.launch(
      kernels_of<HopperKernels>(id).gemm[index],
      {.blocks = blocks,
       .threads = shape.threads(),
       .shared_bytes = plan.shared_bytes(),
       .cluster = splits,
       .spread = shape.resident > 1 && jobs <= encoder.gpu().resident_clusters(splits, 1)},
      args);
  encoder.detail("{}, {} rows x {} tokens, {} splits", scheme_of(id).name, shape.rows(),
                 shape.tokens, splits);
}

}  // namespace packdot::cuda
