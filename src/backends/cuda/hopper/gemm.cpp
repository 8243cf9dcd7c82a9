#include "backends/cuda/hopper/gemm.h"

#include <limits>

#include "backends/cuda/hopper/tensor_map.h"
#include "backends/cuda/kernels/shards.h"
#include "backends/cuda/matmul.h"

namespace packdot::cuda {
namespace {

struct GemmChoice {
  size_t shape = 0;
  int splits = 1;
  double microseconds = 0;
};

int64_t count_jobs(const GemmShape& shape, const MatmulArgs& product) {
  return ceil_div(product.weights.tile_count(), shape.tiles()) *
         ceil_div(product.tokens, shape.tokens);
}

/// Microseconds for 1024 columns of each shape.
struct GemmRates {
  std::array<double, kGemmShapes.size()> alone;     ///< with the multiprocessor to itself
  std::array<double, kGemmShapes.size()> together;  ///< for two blocks on one
};

// On an H100: Q4_K stands for all that are decoded.
constexpr GemmRates kDecodedRates = {{3.0, 3.0, 4.1, 5.5, 11.8, 11.2, 0, 6.3}, {5.2, 5.25, 6.9}};
constexpr GemmRates kByteRates = {{1.8, 1.8, 2.5, 3.3, 6.1, 5.4, 6.9, 3.7}, {3.1, 3.15, 4.1}};

/// In microseconds.
double estimate(const Gpu& gpu, const GemmRates& rates, size_t index, int splits,
                const MatmulArgs& product) {
  constexpr double kStart = 2.4;
  constexpr double kSplit = 0.08;
  constexpr double kOutput = 0.07;   // of each thread, unless they leave in bulk
  constexpr double kCrowding = 1.6;  // if the last wave leaves the next kernel no room to start

  const GemmShape& shape = kGemmShapes[index];
  const double outputs = std::min(product.tokens, shape.tokens) * shape.warp_tiles / 2.0;
  const double fixed = kStart + kSplit * (splits - 1) +
                       (can_store_in_bulk(shape, splits, product) ? 0 : kOutput * outputs);
  const double length = product.weights.cols / 1024.0 / splits;
  const int64_t jobs = count_jobs(shape, product);
  const int64_t most = gpu.resident_clusters(splits, shape.resident);
  const int64_t earlier = (jobs - 1) / most;
  const int64_t rest = jobs - earlier * most;

  // The waves of whole jobs come first. Decoding keeps short ones from gaining in proportion.
  const double filled =
      1.0 * shape.width_for((product.tokens - 1) % shape.tokens + 1) / shape.tokens;
  const double short_share = shape.tokens <= 32 ? 1 : 0.55 + 0.45 * filled;
  const int64_t whole_waves = ceil_div(
      ceil_div(product.weights.tile_count(), shape.tiles()) * (product.tokens / shape.tokens),
      most);
  const auto time_of = [&](int64_t wave, bool together) {
    const double rate = (together && shape.resident > 1 ? rates.together : rates.alone)[index];
    return fixed + length * rate * (wave < whole_waves ? 1 : short_share);
  };
  const double alone = time_of(earlier, false);
  const double full = time_of(earlier, true);
  const double last = rest > gpu.resident_clusters(splits, 1) ? full
                      : earlier > 0                           ? (alone + full) / 2
                                                              : alone;
  const int64_t earlier_whole = std::min(whole_waves, earlier);
  return static_cast<double>(earlier_whole) * time_of(0, true) +
         static_cast<double>(earlier - earlier_whole) * full + last +
         kCrowding * static_cast<double>(rest) / static_cast<double>(most);
}

GemmChoice choose_gemm(const Gpu& gpu, SchemeId id, const MatmulArgs& product) {
  PreferredShape preferred = gpu.preferred_shape().value_or(PreferredShape{});
  if (preferred.index == PreferredShape::kFolded ||
      (preferred.index > PreferredShape::kMatvec &&
       !has_gemm(id, kGemmShapes[preferred.index - PreferredShape::kMatvec - 1]))) {
    preferred = {};
  }
  const GemmRates& rates = is_in_bytes(gemm_operand_of(id)) ? kByteRates : kDecodedRates;
  GemmChoice best;
  double least = std::numeric_limits<double>::infinity();
  for (size_t index = 0; index < kGemmShapes.size(); ++index) {
    const bool asked = preferred.index == PreferredShape::kMatvec + 1 + index;
    if (preferred.index > PreferredShape::kMatvec && !asked) continue;
    if (!has_gemm(id, kGemmShapes[index])) continue;
    const GemmPlan plan(id, kGemmShapes[index]);
    const int64_t stages = ceil_div(product.weights.cols, plan.tile.cols);
    for (int splits = 1; splits <= std::min<int64_t>(stages, kMostClusterBlocks); ++splits) {
      if (plan.shape.inbox_bytes(splits) > plan.scales_at()) continue;
      if (gpu.resident_clusters(splits, 1) == 0) break;
      if (splits == preferred.splits) return {index, splits};
      if (splits == 7) continue;  // it nearly always measures slower than 6
      if (const double time = estimate(gpu, rates, index, splits, product); time < least) {
        least = time;
        best = {index, splits, time};
      }
    }
  }
  return best;
}

void map_inputs(GemmArgs& args, SchemeId id, const GemmPlan& plan, const Rows& x, int experts = 0) {
  const TiledMatrix& w = args.weights;
  const int element = kPanelBytes / plan.panel_cols;
  const auto map_x = [&](int tokens) -> CUtensorMap {
    if (tokens == 0) return {};
    const auto [width, channels] = args.windows;
    const int64_t cols = width > 0 ? channels : round_up(w.cols, 16 / element);
    const BoxedRows rows = {
        x.data, x.pitch, element, {cols, args.tokens}, {plan.panel_cols, tokens}, true};
    return width > 0 ? windows_map(rows, width) : tensor_map(rows);
  };
  const int share = plan.shape.tokens / (args.paired ? 2 : 1);
  args.x[0] = map_x(share);
  args.x[1] = map_x(experts > 0 ? share / 2 : args.tokens % share);
  map_weights(args, id, plan.tile, plan.shape.tiles(), experts);
}

void launch_chosen(Launcher& launcher, SchemeId id, const MatmulArgs& product, GemmChoice choice,
                   Turn turn, Windows windows) {
  const Gpu& gpu = launcher.gpu();
  const auto [index, splits, microseconds] = choice;
  const GemmPlan plan(id, kGemmShapes[index]);
  const GemmShape& shape = plan.shape;
  const int64_t jobs = count_jobs(shape, product);
  const bool in_bulk = can_store_in_bulk(shape, splits, product);
  GemmArgs args{.weights = product.weights,
                .tokens = product.tokens,
                .splits = splits,
                .in_bulk = in_bulk,
                .paired = in_bulk && gains_by_pairs(gpu, shape, product),
                .reads_once = product.tokens <= shape.tokens,
                .windows = windows,
                .turn = turn,
                .epilogue = product.epilogue};
  if (!launcher.dry()) map_inputs(args, id, plan, product.x);
  if (!launcher.dry() && in_bulk) map_outputs(args, shape);
  launcher.launch(
      kernels_of<GemmKernels>(id).gemm[index],
      {.blocks = in_bulk ? std::min<int64_t>(jobs, gpu.multiprocessors()) : jobs * splits,
       .threads = shape.threads(),
       .shared_bytes = plan.shared_bytes(),
       .cluster = args.paired ? 2 : splits,
       .spread = shape.resident > 1 && jobs <= gpu.resident_clusters(splits, 1)},
      args);
  launcher.detail("{}, {} rows x {} tokens, {} splits{}{}", scheme_of(id).name, shape.rows(),
                  shape.tokens, splits, args.paired ? ", paired" : "",
                  windows.width > 0 ? ", windows" : "");
}

}  // namespace

bool can_store_in_bulk(const GemmShape& shape, int splits, const MatmulArgs& product) {
  const Epilogue& e = product.epilogue;
  const bool aligned = e.y.aligned() && product.weights.rows % 2 == 0 &&
                       product.weights.half_rows() * size_of(e.y.type) % 16 == 0;
  return shape.stores_in_bulk() && splits == 1 && aligned && !e.residual;
}

bool gains_by_pairs(const Gpu& gpu, const GemmShape& shape, const MatmulArgs& product) {
  // The smallest of these shapes is chosen where weights stream from memory, and gains nothing.
  return shape.rows() * shape.tokens > 128 * 128 &&
         ceil_div(product.weights.tile_count(), shape.tiles()) % 2 == 0 &&
         2 * gpu.resident_clusters(2, 1) == gpu.multiprocessors();
}

void map_weights(GemmArgs& args, SchemeId id, const StagedTile& tile, int tiles, int experts) {
  const TiledMatrix& w = args.weights;
  const auto map_run = [&](int first, int end, int staged) -> CUtensorMap {
    if (first == end) return {};
    return tensor_map({w.tiles + first,
                       w.tile_bytes,
                       8,
                       {(end - first) / 8, w.tile_count(), experts},
                       {staged / 8, tiles}});
  };
  const int groups = std::max(tile.cols >> w.group_shift, 1);
  args.codes = map_run(0, w.groups_at, tile.code_bytes);
  args.groups =
      map_run(w.groups_at, w.supers_at, groups * geometry_of(scheme_of(id)).group_bytes());
  args.supers = map_run(w.supers_at, w.tile_bytes, tile.super_bytes);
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

bool suits_gemm(const Gpu& gpu, SchemeId id, const TiledMatrix& weights) {
  const auto& preferred = gpu.preferred_shape();
  if (!gpu.hopper() || (preferred && preferred->index < PreferredShape::kMatvec)) return false;
  return has_gemm(id) && (gemm_operand_of(id) != Operand::Bytes || weights.cols <= kMostInt8Cols);
}

void launch_gemm(Launcher& launcher, SchemeId id, const MatmulArgs& product, Turn turn) {
  if (launcher.only_measures()) return;
  launch_chosen(launcher, id, product, choose_gemm(launcher.gpu(), id, product), turn, {});
}

double estimate_gemm(const Gpu& gpu, SchemeId id, const MatmulArgs& product) {
  return choose_gemm(gpu, id, product).microseconds;
}

int longest_gemm_run(const TiledMatrix& weights) {
  constexpr int kLongest = 128;
  // TMA stores each half of the rows, from a 16-byte boundary.
  return weights.rows % 16 == 0 ? kLongest : kMostUnpaddedRun;
}

void launch_grouped_gemm(Launcher& launcher, SchemeId id, const MatmulArgs& product, int experts,
                         Turn turn) {
  const auto* shape = std::ranges::find_if(kGemmShapes, [&](const GemmShape& each) {
    return has_grouped_gemm(id, each) && each.tokens >= product.runs.tokens;
  });
  const GemmPlan plan(id, *shape);
  GemmArgs args{.weights = product.weights,
                .tokens = product.tokens,
                .turn = turn,
                .epilogue = product.epilogue,
                .runs = product.runs};
  if (!launcher.dry()) map_inputs(args, id, plan, product.x, experts);
  if (!launcher.dry() && shape->stores_in_bulk()) map_outputs(args, *shape);
  const int64_t jobs = product.runs.most * ceil_div(product.weights.tile_count(), shape->tiles());
  launcher.launch(kernels_of<GemmKernels>(id).grouped_gemm[shape - kGemmShapes.begin()],
                  {std::min(jobs, int64_t{shape->resident} * launcher.gpu().multiprocessors()),
                   shape->threads(), plan.shared_bytes()},
                  args);
  launcher.detail("{}, {} rows x {} tokens", scheme_of(id).name, shape->rows(), shape->tokens);
}

bool suits_windows(const Gpu& gpu, SchemeId id, const TiledMatrix& weights, int64_t pixels) {
  // The maps of smaller pictures have not been tried, and their windows are cheap to write out.
  constexpr int64_t kLeastBytes = 128 << 10;
  const int channels = weights.cols / 9;
  return id == SchemeId::BF16 && suits_gemm(gpu, id, weights) && 2 * channels % kPanelBytes == 0 &&
         2 * pixels * channels >= kLeastBytes;
}

void launch_windows(Launcher& launcher, const MatmulArgs& product, int width) {
  constexpr SchemeId kId = SchemeId::BF16;
  // TMA can add in bf16 too, though it then rounds twice.
  MatmulArgs adding = product;
  if (Epilogue& e = adding.epilogue;
      e.residual && e.residual.data == e.y.data && e.y.type == DType::BF16) {
    e.residual = {};
    e.adds = true;
  }
  const GemmChoice choice = choose_gemm(launcher.gpu(), kId, adding);
  const bool in_bulk = can_store_in_bulk(kGemmShapes[choice.shape], choice.splits, adding);
  launch_chosen(launcher, kId, in_bulk ? adding : product, choice, Turn::Alone,
                {width, product.weights.cols / 9});
}

}  // namespace packdot::cuda
