#include "backends/cuda/kernels/scores.h"
#include "backends/cuda/launcher.h"
#include "backends/cuda/operands.h"
#include "core/check.h"
#include "formats/index_blocks.h"

namespace packdot::cuda {
namespace {

IndexRows index_rows_of(const IndexVectors& vectors, const IndexFormat& format) {
  return {rows_of(vectors.codes), {vectors.scales, format, vectors.codes.rows}};
}

IndexPool index_pool_of(const IndexPages& index, const IndexFormat& format) {
  const IndexBlocks blocks(index, format);
  return {index_rows_of(blocks[0], format), blocks.codes.stride, blocks.scales.stride};
}

int64_t padded(int64_t rows, const IndexFormat& format) {
  return format.layout == ScaleLayout::Preordered ? round_up(rows, kBlockTokens) : rows;
}

void quantize(Launcher& launcher, Fp4Format format, const QuantizeArgs& args) {
  launcher.launch(quantize_kernel(format),
                  {ceil_div(args.rows * args.heads * kWarp, kIndexThreads), kIndexThreads}, args);
}

/// The narrowest that holds a sequence's queries, or else the widest.
size_t score_shape(const Gpu& gpu, int64_t queries) {
  size_t chosen = 0;
  for (size_t i = 1; i < kScoreShapes.size(); ++i) {
    if (kScoreShapes[i].hopper == gpu.hopper() && kScoreShapes[chosen].queries < queries)
      chosen = i;
  }
  return chosen;
}

}  // namespace

void encode(Launcher& launcher, const IndexQuantize& op) {
  const int64_t heads = op.y.heads();
  quantize(launcher, op.format.elements,
           {.x = rows_of(op.x),
            .tokens = op.x.rows,
            .rows = padded(op.x.rows, op.format),
            .heads = static_cast<int>(heads),
            .head_size = static_cast<int>(op.x.cols / heads / op.summed),
            .summed = op.summed,
            .parts = op.parts,
            .tensor_scale = op.tensor_scale,
            .y = {index_rows_of(op.y, op.format)}});
}

void encode(Launcher& launcher, const IndexAppend& op) {
  quantize(launcher, op.format.elements,
           {.x = rows_of(op.k),
            .tokens = op.k.rows,
            .rows = op.k.rows,
            .heads = op.index.heads,
            .head_size = static_cast<int>(op.k.cols / op.index.heads),
            .tensor_scale = op.tensor_scale,
            .y = index_pool_of(op.index, op.format),
            .slots = op.slots.row<int32_t>(0),
            .pool_slots = op.index.pages() * kBlockTokens});
}

void encode(Launcher& launcher, const ReorderScales& op) {
  const bool to_public = op.format.layout == ScaleLayout::Public;
  const Tensor& plain = to_public ? op.y : op.x;
  const IndexFormat from = {op.format.elements,
                            to_public ? ScaleLayout::Preordered : ScaleLayout::Public};
  const int64_t rows = padded(plain.rows, op.format);
  launcher.launch(reorder_kernel(),
                  {ceil_div(rows * plain.cols / ScaleGrid::kQuad, kIndexThreads), kIndexThreads},
                  {.from = {op.x, from, plain.rows},
                   .to = {op.y, op.format, plain.rows},
                   .tokens = plain.rows,
                   .rows = rows,
                   .heads = static_cast<int>(plain.cols / scales_per_vector(from.elements))});
}

void encode(Launcher& launcher, const BlockScores& op) {
  const Gpu& gpu = launcher.gpu();
  const int64_t tokens = op.q.codes.rows;
  const int64_t sharing = op.q.heads() / op.index.heads;
  const int64_t blocks = op.y.rows / op.q.heads();
  const Sequences sequences = sequences_of(op, tokens, kBlockTokens);
  check(std::max({tokens, count_sequences(op), blocks}) <= kMostCount,
        "block_scores: {} queries, {} sequences or {} blocks exceed the limit of {} on cuda",
        tokens, count_sequences(op), blocks, kMostCount);

  const size_t index = score_shape(gpu, ceil_div(tokens, std::max(sequences.count, 1)) * sharing);
  const ScoreShape& shape = kScoreShapes[index];
  const int64_t stack_heads = ceil_div(sharing, ceil_div(sharing, shape.queries));
  const auto across = static_cast<unsigned>(ceil_div(tokens, kWarp));
  const auto down = static_cast<unsigned>(ceil_div(blocks, kWarp));
  const ScoreArgs args = {
      .q = index_rows_of(op.q, op.format),
      .fp8_queries = op.q.fp8,
      .keys = index_pool_of(op.index, op.format),
      .key_heads = op.index.heads,
      .sharing = static_cast<int>(sharing),
      .pool_pages = static_cast<unsigned>(op.index.pages()),
      .sequences = sequences,
      .pages = op.ragged.pages.row<int32_t>(0),
      .blocks = static_cast<int>(blocks),
      .tile_tokens = static_cast<int>(shape.queries / stack_heads),
      .stack_heads = static_cast<int>(stack_heads),
      .stacks = static_cast<int>(op.index.heads * ceil_div(sharing, stack_heads)),
      .pieces = {across, down, across * down * static_cast<unsigned>(op.q.heads())},
      .plan = {launcher.take_workspace<ScoreTotals>(1), launcher.take_workspace<ScoreTile>(tokens),
               launcher.take_workspace<int>(tokens)},
      .y = rows_of(op.y),
      .valid = op.valid.row<int32_t>(0)};
  const int64_t threads = std::min<int64_t>(round_up(tokens, kWarp), ScorePlan::kThreads);
  launcher.launch(plan_scores_kernel(), {1, static_cast<int>(threads)}, args);
  const int64_t at_once = std::min(shape.blocks, gpu.blocks_with(shape.shared_bytes()));
  launcher.launch(
      (shape.hopper ? hopper_scores_kernel : scores_kernel)(op.format.elements, index),
      {at_once * gpu.multiprocessors(), ScoreShape::kWarps * kWarp, shape.shared_bytes()}, args);
  launcher.detail("{}, {} tokens of {} heads", name_of(op.format.elements), args.tile_tokens,
                  stack_heads);
}

}  // namespace packdot::cuda
