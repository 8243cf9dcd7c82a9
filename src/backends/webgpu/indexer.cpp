#include "backends/webgpu/sequences.h"
#include "core/math.h"
#include "formats/fp4.h"
#include "formats/index_blocks.h"

namespace packdot::webgpu {
namespace {

constexpr int kIndexThreads = 128;

/// Makes `name` readable through shaders/scale_grid.wgsl.
void add_grid(Kernel& kernel, std::string_view name, const IndexFormat& format, int64_t heads) {
  kernel.instantiate("scale_grid.wgsl", name,
                     {{"TILED", format.layout == ScaleLayout::Preordered},
                      {"QUADS", scales_per_vector(format.elements) / 4},
                      {"HEADS", heads}});
}

Tensor words_of(const Tensor& bytes) { return viewed_as(DType::I32, bytes); }

Kernel kernel_for(std::string_view name, const IndexFormat& format) {
  return Kernel(name, kIndexThreads)
      .define("NVFP4", format.elements == Fp4Format::Nvfp4)
      .define("GROUP", group_size(format.elements))
      .define("QUADS", scales_per_vector(format.elements) / 4);
}

/// Rows of scales, with the padding of their layout.
int64_t padded_rows(const IndexFormat& format, int64_t rows) {
  return format.layout == ScaleLayout::Preordered ? round_up(rows, kBlockTokens) : rows;
}

struct Quantizing {
  Tensor x;
  Tensor slots;
  IndexVectors y;  ///< with slots, a row for each block
  IndexFormat format;
  float tensor_scale;
  int64_t heads;
  int summed = 1;
  int parts = 1;
};

void quantize(Recorder& recorder, const Quantizing& job) {
  if (job.y.codes.rows == 0) return;
  for (const Run& run : recorder.runs(job.x.rows, {job.x, job.slots ? Tensor() : job.y.codes})) {
    const bool pads = !job.slots && run.first + run.count == job.x.rows;
    const int64_t rows = pads ? padded_rows(job.format, job.x.rows) - run.first : run.count;
    Kernel kernel = kernel_for("index_quantize", job.format);
    add_grid(kernel, "scales", job.format, job.heads);
    kernel.reads("x", run.rows(job.x))
        .reads("slots", run.cols(job.slots))
        .writes("codes", words_of(job.slots ? job.y.codes : run.rows(job.y.codes)))
        .writes("scales", words_of(job.y.scales))
        .pass("tensor_scale", job.tensor_scale)
        .pass("heads", job.heads)
        .pass("summed", job.summed)
        .pass("parts", job.parts)
        .pass("first_row", run.first)
        .pass("rows", rows);
    recorder.dispatch_threads(std::move(kernel),
                              rows * job.heads * scales_per_vector(job.format.elements) / 4);
  }
}

}  // namespace

void encode(Recorder& recorder, const IndexQuantize& op) {
  quantize(recorder,
           {op.x, {}, op.y, op.format, op.tensor_scale, op.y.heads(), op.summed, op.parts});
}

void encode(Recorder& recorder, const IndexAppend& op) {
  const IndexBlocks pool(op.index, op.format);
  quantize(recorder,
           {op.k, op.slots, {pool.codes, pool.scales}, op.format, op.tensor_scale, op.index.heads});
}

void encode(Recorder& recorder, const ReorderScales& op) {
  const bool to_public = op.format.layout == ScaleLayout::Public;
  const Tensor& plain = to_public ? op.y : op.x;
  const int64_t heads = plain.cols / scales_per_vector(op.format.elements);
  const int64_t rows = padded_rows(op.format, plain.rows);
  Kernel kernel = kernel_for("reorder_scales", op.format);
  add_grid(kernel, "x",
           {op.format.elements, to_public ? ScaleLayout::Preordered : ScaleLayout::Public}, heads);
  add_grid(kernel, "y", op.format, heads);
  kernel.reads("x", words_of(op.x)).writes("y", words_of(op.y));
  kernel.pass("rows", plain.rows).pass("padded_rows", rows);
  recorder.dispatch_threads(std::move(kernel), rows * plain.cols / 4);
}

void encode(Recorder& recorder, const BlockScores& op) {
  const int64_t heads = op.q.heads();
  const int64_t sharing = heads / op.index.heads;
  const int64_t blocks = op.y.rows / heads;
  const int64_t sequences = std::max<int64_t>(op.query_starts.cols - 1, 1);
  const IndexBlocks pool(op.index, op.format);
  key_capacity(op.ragged.pages, kBlockTokens);
  // All heads at once if their scores fit a binding, and otherwise one at a time.
  const int64_t fit = recorder.rows_that_fit({op.y}) / std::max<int64_t>(blocks, 1);
  const int64_t span = fit >= heads ? heads : 1;
  const int64_t tile_heads = std::min({sharing, span, int64_t{16}});
  const int64_t head_tiles = span == 1 ? 1 : ceil_div(sharing, tile_heads);
  const int queries = team_for(tile_heads * ceil_div(op.y.cols, sequences), kIndexThreads);

  for (int64_t first = 0; first < heads; first += span) {
    for (const Run& run : recorder.runs(op.y.cols, {op.q.codes})) {
      Kernel kernel = kernel_for("block_scores", op.format);
      const int64_t tiles = bind_sequences(kernel, op, run, queries / tile_heads, kBlockTokens);
      const bool has_keys = op.index.pages() > 0 && op.ragged.pages.cols > 0;
      if (!op.q.fp8) add_grid(kernel, "q_scales", op.format, heads);
      if (has_keys) add_grid(kernel, "key_scales", op.format, 1);
      kernel.reads("q", words_of(run.rows(op.q.codes)))
          .reads("q_scales", words_of(op.q.scales))
          .reads("keys", has_keys ? words_of(pool.codes) : Tensor())
          .reads("key_scales", has_keys ? words_of(pool.scales) : Tensor())
          .reads("table", op.ragged.pages)
          .writes("y", run.cols(op.y.slice_rows(first * blocks, span * blocks)))
          .writes("valid", first == 0 ? run.cols(op.valid) : Tensor())
          .define("HEADS", tile_heads)
          .define("TEAM", kIndexThreads / queries)
          .pass("blocks", blocks)
          .pass("key_heads", op.index.heads)
          .pass("sharing", sharing)
          .pass("first_head", first)
          .pass("head_tiles", head_tiles);
      const int64_t key_heads = span == 1 ? 1 : op.index.heads;
      recorder.dispatch(
          std::move(kernel), tiles * std::max<int64_t>(blocks, 1) * head_tiles * key_heads,
          2.0 * static_cast<double>(run.count * span * blocks * kBlockTokens * 2 * kIndexBytes));
    }
  }
}

}  // namespace packdot::webgpu
