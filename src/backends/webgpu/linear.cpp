#include "backends/webgpu/linear.h"

#include <optional>

#include "ops/op.h"

namespace packdot::webgpu {
namespace {

constexpr int kMatvecThreads = 128;
constexpr int kTileQuads = 32;
constexpr int kLeastTileTokens = 32;
constexpr int kMostTileTokens = 128;
/// With more columns, the integer sum of a whole row could overflow.
constexpr int64_t kMostIntegerCols = INT32_MAX / (127 * 128);

/// How activations reach a product, which is the number of them that share an int8 scale.
enum class Rounding : int8_t { None = 0, By16 = kActivationGroup, By32 = kChunk, ByRow = -1 };

Rounding rounding_for(const Linear& op, const Layout& layout) {
  if (scheme_of(layout.scheme).dense() || op.activations == Activations::Floats) {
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
  Tensor values;  ///< floats, or words of four int8
  Tensor steps;   ///< for each 16 int8: their scale, and their sum times it
};

Prepared prepare(Recorder& recorder, const Linear& op, const Tensor& x, Rounding rounding) {
  const bool floats = rounding == Rounding::None;
  const bool measured = op.norm.weight || op.modulation.scale || rounding == Rounding::ByRow;
  if (floats && !measured && op.rotation == 0) return {rounding, x};

  constexpr int kThreads = 256;
  const int64_t cols = round_up(x.cols, kChunk);
  Prepared out = {rounding, recorder.scratch(Scratch::kFirst, floats ? DType::F32 : DType::I32,
                                             x.rows, floats ? cols : cols / 4)};
  if (!floats) out.steps = recorder.scratch(Scratch::kSecond, DType::F32, x.rows, cols / 8);
  // Workgroups that share a row each measure all of it, which pays only while others are idle.
  const int64_t parts =
      measured && 8 * x.rows >= Recorder::kFullGrid ? 1 : ceil_div(cols, int64_t{4} * kThreads);
  recorder.dispatch(Kernel("prepare", kThreads)
                        .reads("x", x)
                        .reads("norm", op.norm.weight)
                        .reads("shift", op.modulation.shift)
                        .reads("scale", op.modulation.scale)
                        .writes("values", out.values)
                        .writes("steps", out.steps)
                        .define("ROTATION", op.rotation > 1 ? op.rotation : 0)
                        .define("ROUNDED", std::max(static_cast<int>(rounding), 0))
                        .define("BY_ROW", rounding == Rounding::ByRow)
                        .pass("eps", op.norm.weight ? op.norm.eps : op.modulation.eps)
                        .pass("parts", parts),
                    x.rows * parts);
  return out;
}

/// Tiles multiply three times as fast or more, but only if they are full, and enough to fill a GPU.
bool suits_matvec(int64_t tokens, const QuadLayout& shape, bool floats) {
  const int64_t tiles = ceil_div(shape.quads(), kTileQuads) * ceil_div(tokens, kLeastTileTokens);
  return (floats ? 2 : 1) * tokens <= (4 * tiles > Recorder::kFullGrid ? 16 : 64);
}

void dispatch_matvec(Recorder& recorder, Kernel kernel, int64_t tokens, const QuadLayout& shape,
                     const Piece& piece) {
  // A larger team has more to reduce, so it is for matrices whose rows alone give too few threads.
  constexpr int64_t kBusyThreads = 512 * Recorder::kFullGrid;
  const int64_t wanted = std::max<int64_t>(kBusyThreads / piece.quads, 32);
  const int team = team_for(std::min(shape.chunks, wanted), kMatvecThreads);
  const int together = tokens == 1 ? 1 : recorder.limits().software ? 2 : 4;
  const int64_t token_tiles = ceil_div(tokens, together);
  kernel.define("TOKENS", together).define("TEAM", team).pass("token_tiles", token_tiles);
  recorder.dispatch(std::move(kernel), ceil_div(piece.quads * team, kMatvecThreads) * token_tiles);
}

void multiply(Recorder& recorder, const Linear& op, const Run& run, const MatrixSegment& segment,
              const Prepared& x) {
  const QuadWeights& weights = weights_of(segment);
  const bool floats = x.rounding == Rounding::None;
  const bool few = suits_matvec(run.count, weights.shape, floats);
  const Run outputs = {segment.first_row, op.swiglu ? segment.rows / 2 : segment.rows};
  const bool whole_rows = segment.layout.scheme == SchemeId::W8A8 && op.x.cols <= kMostIntegerCols;
  const bool halves = x.rounding == Rounding::By16 || segment.layout.group < kChunk;
  for (const Piece& piece : weights.pieces) {
    Kernel kernel = few ? Kernel("matvec", kMatvecThreads)
                        : Kernel(floats ? "matmul_floats" : "matmul_int8", kTileThreads);
    weights.bind(kernel, piece);
    kernel.reads("x", x.values)
        .reads("steps", x.steps)
        .reads("bias", Run{segment.first_row, segment.rows}.cols(op.bias))
        .reads("gate", outputs.cols(op.gate))
        .reads("residual", outputs.cols(run.rows(op.residual)))
        .writes("y", outputs.cols(run.rows(op.y)))
        .define("SWIGLU", op.swiglu)
        .define("WHOLE_ROWS", whole_rows)
        .define("SUMS", halves ? 2 : 1)
        .define("SUM_VECTORS", halves ? 1 : 2);
    if (few) {
      dispatch_matvec(recorder, std::move(kernel), run.count, weights.shape, piece);
    } else {
      dispatch_tiles(recorder, std::move(kernel), run.count, piece);
    }
  }
}

}  // namespace

void dispatch_tiles(Recorder& recorder, Kernel kernel, int64_t tokens, const Piece& piece) {
  const int64_t quad_tiles = ceil_div(piece.quads, kTileQuads);
  int tile_tokens = std::max(team_for(tokens, kMostTileTokens), kLeastTileTokens);
  while (tile_tokens > kLeastTileTokens &&
         quad_tiles * ceil_div(tokens, tile_tokens) < Recorder::kFullGrid) {
    tile_tokens /= 2;
  }
  const int64_t token_tiles = ceil_div(tokens, tile_tokens);
  kernel.define("TILE_QUADS", kTileQuads)
      .define("TILE_TOKENS", tile_tokens)
      .define("TOKENS", tile_tokens * kTileQuads / kTileThreads)
      .define("FETCHES", ceil_div(4 * tile_tokens, kTileThreads))
      .pass("token_tiles", token_tiles);
  recorder.dispatch(std::move(kernel), quad_tiles * token_tiles);
}

void encode(Recorder& recorder, const Linear& op) {
  const int64_t scratch = 4 * round_up(op.x.cols, kChunk);
  for (const Run& run : recorder.runs(op.x.rows, {op.x, op.y, op.residual}, scratch)) {
    std::optional<Prepared> x;
    for (const MatrixSegment& segment : op.weights.data().segments) {
      const Rounding rounding = rounding_for(op, segment.layout);
      if (!x || x->rounding != rounding) x = prepare(recorder, op, run.rows(op.x), rounding);
      multiply(recorder, op, run, segment, *x);
    }
  }
}

void encode(Recorder& recorder, const Embed& op) {
  const QuadWeights& weights = weights_of(op.table.data().segments.front());
  for (const Run& run : recorder.runs(op.y.rows, {op.y})) {
    for (const Piece& piece : weights.pieces) {
      Kernel kernel("embed", 64);
      weights.bind(kernel, piece);
      kernel.reads("ids", run.cols(op.ids)).writes("y", run.rows(op.y));
      recorder.dispatch_threads(std::move(kernel), run.count * ceil_div(op.y.cols, 4));
    }
  }
}

}  // namespace packdot::webgpu
