#include "backends/webgpu/linear.h"

#include <optional>

#include "ops/op.h"

namespace packdot::webgpu {
namespace {

constexpr int kPrepareThreads = 256;
static_assert(kMaxRotation <= 4 * kPrepareThreads);
constexpr int kMatvecThreads = 128;
constexpr int kRawThreads = 256;
constexpr int kTileQuads = 32;
constexpr int kLeastTileTokens = 32;
constexpr int kMostTileTokens = 128;
/// With more columns, the integer sum of a whole row could overflow.
constexpr int64_t kMostIntegerCols = INT32_MAX / (127 * 128);

/// How activations reach a product, which is the number of them that share an int8 scale.
enum class Rounding : int8_t { None = 0, By16 = kActivationGroup, By32 = kChunk, ByRow = -1 };

Rounding rounding_for(const Linear& op, const Layout& layout) {
  if (!scheme_of(layout.scheme).has_integer_levels() || op.activations == Activations::Floats) {
    return Rounding::None;
  }
  if (layout.scheme == SchemeId::W8A8 || op.activations == Activations::Int8Rows) {
    return Rounding::ByRow;
  }
  return op.activations == Activations::Int8Groups ? Rounding::By16 : Rounding::By32;
}

/// Activations as products take them.
struct Prepared {
  Rounding rounding;
  Tensor values;     ///< floats, or words of four int8
  Tensor steps;      ///< for each 16 int8: their scale, and their sum times it
  bool raw = false;  ///< the values are x, which the product has yet to normalise and round
};

/// `parts` workgroups share a row. `last_signs` follow the rotation.
void dispatch_prologue(Recorder& recorder, const Linear& op, const Prepared& out, int64_t parts,
                       const Tensor& last_signs = {}) {
  recorder.dispatch(Kernel("prepare", kPrepareThreads)
                        .reads("x", op.x)
                        .reads("norm", op.norm.weight)
                        .reads("shift", op.modulation.shift)
                        .reads("scale", op.modulation.scale)
                        .reads("signs", op.signs)
                        .reads("last_signs", last_signs)
                        .writes("values", out.values)
                        .writes("steps", out.steps)
                        .define("ROTATION", op.rotation > 1 ? op.rotation : 0)
                        .define("ROUNDED", std::max(static_cast<int>(out.rounding), 0))
                        .define("BY_ROW", out.rounding == Rounding::ByRow)
                        .pass("eps", op.norm.weight ? op.norm.eps : op.modulation.eps)
                        .pass("parts", parts),
                    op.x.rows * parts);
}

bool suits_raw_matvec(const Linear& op, Rounding rounding) {
  // Every workgroup repeats the norm, which in a larger product costs more than a dispatch.
  constexpr int64_t kMostWeightsWithNorm = int64_t{32} << 20;
  return op.x.rows == 1 && rounding == Rounding::By32 && op.x.cols % kChunk == 0 &&
         !op.modulation.scale && op.rotation == 0 &&
         (!op.norm.weight || op.weights.rows() * op.x.cols <= kMostWeightsWithNorm);
}

Prepared prepare(Recorder& recorder, const Linear& op, Rounding rounding, bool grouped) {
  const Tensor& x = op.x;
  if (!grouped && suits_raw_matvec(op, rounding)) return {rounding, x, {}, true};
  const bool floats = rounding == Rounding::None;
  const bool measured = op.norm.weight || op.modulation.scale || rounding == Rounding::ByRow;
  if (floats && !measured && op.rotation == 0) return {rounding, x};

  const int64_t cols = round_up(x.cols, kChunk);
  Prepared out = {rounding, recorder.scratch(Scratch::kFirst, floats ? DType::F32 : DType::I32,
                                             x.rows, floats ? cols : cols / 4)};
  if (!floats) out.steps = recorder.scratch(Scratch::kSecond, DType::F32, x.rows, cols / 8);
  // Workgroups that share a row each measure all of it, which pays only while others are idle.
  const bool whole = measured && 8 * x.rows >= Recorder::kFullGrid;
  dispatch_prologue(recorder, op, out, whole ? 1 : ceil_div(cols, int64_t{4} * kPrepareThreads));
  return out;
}

/// Tiles multiply three times as fast or more, but only if they are full, and enough to fill a GPU.
bool suits_matvec(int64_t tokens, const QuadLayout& shape, bool floats) {
  const int64_t tiles = ceil_div(shape.quads(), kTileQuads) * ceil_div(tokens, kLeastTileTokens);
  return (floats ? 2 : 1) * tokens <= (4 * tiles > Recorder::kFullGrid ? 16 : 64);
}

/// A product's tiles of tokens, and the quads that each of them meets.
struct Tiling {
  int tokens;
  int64_t tiles;
  int64_t quads;
};

double flops_of(const Tiling& tiling, const QuadLayout& shape) {
  // Reading a weight takes about as long as multiplying it by this many tokens.
  constexpr int64_t kLeastTokens = 8;
  const int64_t tokens = std::max<int64_t>(tiling.tokens, kLeastTokens) * tiling.tiles;
  return 2.0 * static_cast<double>(tokens * tiling.quads * kQuadRows * shape.cols);
}

int matvec_tokens(const Limits& limits, int64_t tokens) {
  return tokens <= 1 ? 1 : limits.software ? 2 : 4;
}

void dispatch_matvec(Recorder& recorder, Kernel kernel, const QuadLayout& shape,
                     const Tiling& tiling) {
  // A larger team has more to reduce, so it is for matrices whose rows alone give too few threads.
  constexpr int64_t kBusyThreads = 512 * Recorder::kFullGrid;
  const int64_t wanted = std::max<int64_t>(kBusyThreads / tiling.quads, 32);
  const int team = team_for(std::min(shape.chunks, wanted), kMatvecThreads);
  kernel.define("TOKENS", tiling.tokens).define("TEAM", team).pass("token_tiles", tiling.tiles);
  recorder.dispatch(std::move(kernel), ceil_div(tiling.quads * team, kMatvecThreads) * tiling.tiles,
                    flops_of(tiling, shape));
}

void dispatch_raw_matvec(Recorder& recorder, Kernel kernel, const QuadLayout& shape,
                         int64_t quads) {
  // Smaller teams share the rounding among more quads, but each has longer to walk.
  constexpr int64_t kBusyThreads = 192 * Recorder::kFullGrid;
  const int64_t teams = ceil_div(quads, 2);
  const int64_t wanted = std::max<int64_t>(kBusyThreads / teams, 64);
  const int team = std::max(team_for(std::min(shape.chunks, wanted), kMatvecThreads), 2);
  kernel.define("TOKENS", 1).define("TEAM", team).define("ROUNDS", ceil_div(4 * team, kRawThreads));
  recorder.dispatch(std::move(kernel), ceil_div(teams * team, kRawThreads),
                    flops_of({1, 1, quads}, shape));
}

void dispatch_tiling(Recorder& recorder, Kernel kernel, const QuadLayout& shape,
                     const Tiling& tiling) {
  kernel.define("TILE_QUADS", kTileQuads)
      .define("TILE_TOKENS", tiling.tokens)
      .define("TOKENS", tiling.tokens * kTileQuads / kTileThreads)
      .define("FETCHES", ceil_div(4 * tiling.tokens, kTileThreads))
      .pass("token_tiles", tiling.tiles);
  recorder.dispatch(std::move(kernel), ceil_div(tiling.quads, kTileQuads) * tiling.tiles,
                    flops_of(tiling, shape));
}

/// `op` has just the rows that were prepared.
void multiply(Recorder& recorder, const Linear& op, const MatrixSegment& segment, const Prepared& x,
              const Tensor& runs) {
  const QuadWeights& weights = weights_of(segment);
  const QuadLayout& shape = weights.shape;
  const bool floats = x.rounding == Rounding::None;
  const auto run_length = static_cast<int>(runs.cols - 1);
  const bool few = runs ? run_length < kLeastTileTokens : suits_matvec(op.x.rows, shape, floats);
  const Run outputs = {segment.first_row / weights.experts,
                       op.swiglu ? shape.rows / 2 : shape.rows};
  const bool whole_rows = segment.layout.scheme == SchemeId::W8A8 && op.x.cols <= kMostIntegerCols;
  const bool halves = x.rounding == Rounding::By16 || segment.layout.group < kChunk;
  for (const Piece& piece : weights.pieces) {
    Kernel kernel = x.raw ? Kernel("matvec_raw", kRawThreads)
                    : few ? Kernel("matvec", kMatvecThreads)
                          : Kernel(floats ? "matmul_floats" : "matmul_int8", kTileThreads);
    weights.bind(kernel, piece, runs);
    kernel.reads("x", x.values)
        .reads("steps", x.steps)
        .reads("bias", Run{outputs.first, shape.rows}.cols(op.bias))
        .reads("gate", outputs.cols(op.gate))
        .reads("residual", outputs.cols(op.residual))
        .writes("y", outputs.cols(op.y))
        .define("SWIGLU", op.swiglu)
        .define("WHOLE_ROWS", whole_rows)
        .define("SUMS", halves ? 2 : 1)
        .define("SUM_VECTORS", halves ? 1 : 2);
    if (op.swiglu) pass_activation(kernel, op.activation);
    if (runs) {
      kernel.pass("expert_quads", shape.quads()).pass("token_pairs", op.y.rows / op.x.rows);
      const Tiling tiling = {run_length, runs.rows, shape.quads()};
      few ? dispatch_matvec(recorder, std::move(kernel), shape, tiling)
          : dispatch_tiling(recorder, std::move(kernel), shape, tiling);
    } else if (x.raw) {
      kernel.reads("norm", op.norm.weight).pass("eps", op.norm.eps);
      dispatch_raw_matvec(recorder, std::move(kernel), shape, piece.quads);
    } else if (few) {
      const int together = matvec_tokens(recorder.limits(), op.x.rows);
      dispatch_matvec(recorder, std::move(kernel), shape,
                      {together, ceil_div(op.x.rows, together), piece.quads});
    } else {
      dispatch_tiles(recorder, std::move(kernel), op.x.rows, shape, piece);
    }
  }
}

void multiply_segments(Recorder& recorder, const Linear& op, const Tensor& runs = {}) {
  std::optional<Prepared> x;
  for (const MatrixSegment& segment : op.weights.data().segments) {
    const Rounding rounding = rounding_for(op, segment.layout);
    if (!x || x->rounding != rounding) x = prepare(recorder, op, rounding, static_cast<bool>(runs));
    multiply(recorder, op, segment, *x, runs);
  }
}

}  // namespace

void dispatch_tiles(Recorder& recorder, Kernel kernel, int64_t tokens, const QuadLayout& shape,
                    const Piece& piece) {
  const int64_t quad_tiles = ceil_div(piece.quads, kTileQuads);
  int tile_tokens = std::max(team_for(tokens, kMostTileTokens), kLeastTileTokens);
  while (tile_tokens > kLeastTileTokens &&
         quad_tiles * ceil_div(tokens, tile_tokens) < Recorder::kFullGrid) {
    tile_tokens /= 2;
  }
  dispatch_tiling(recorder, std::move(kernel), shape,
                  {tile_tokens, ceil_div(tokens, tile_tokens), piece.quads});
}

int run_length_for(const Limits& limits, int64_t mean) {
  if (2 * mean < kLeastTileTokens) return matvec_tokens(limits, mean);
  return std::max(team_for(mean / 2, kMostTileTokens), kLeastTileTokens);
}

void encode_grouped(Recorder& recorder, const Linear& op, const Tensor& runs) {
  multiply_segments(recorder, op, runs);
}

void encode(Recorder& recorder, const Linear& op) {
  const int64_t scratch = 4 * round_up(op.x.cols, kChunk);
  for (const Run& run : recorder.runs(op.x.rows, {op.x, op.y, op.residual}, scratch)) {
    Linear part = op;
    for (Tensor* tensor : {&part.x, &part.y, &part.residual}) *tensor = run.rows(*tensor);
    multiply_segments(recorder, part);
  }
}

void encode(Recorder& recorder, const Embed& op) {
  const QuadWeights& weights = weights_of(op.table.data().segments.front());
  for (const Run& run : recorder.runs(op.y.rows, {op.y}, op.rotation > 0 ? 4 * op.y.cols : 0)) {
    const Tensor rows = op.rotation > 0
                            ? recorder.scratch(Scratch::kFirst, DType::F32, run.count, op.y.cols)
                            : run.rows(op.y);
    for (const Piece& piece : weights.pieces) {
      Kernel kernel("embed", 64);
      weights.bind(kernel, piece);
      kernel.reads("ids", run.cols(op.ids)).writes("y", rows);
      recorder.dispatch_threads(std::move(kernel), run.count * ceil_div(op.y.cols, 4));
    }
    if (op.rotation == 0) continue;
    dispatch_prologue(recorder, {.x = rows, .rotation = op.rotation},
                      {Rounding::None, run.rows(op.y)}, 1, op.signs);
  }
}

}  // namespace packdot::webgpu
