#include "backends/cuda/kernels/delta_net.h"

#include "backends/cuda/launcher.h"
#include "backends/cuda/matmul.h"

namespace packdot::cuda {
namespace {

/// The most that the sequences can have, each with a short one at both ends. None for a decode
/// step, in which delta_step would also get a longer sequence right. Nor with intermediate states,
/// which a chunk never forms.
int64_t most_chunks(const DeltaNet& op, const DeltaShape& shape) {
  if (op.intermediates) return 0;
  const int64_t sequences = op.sources.cols;
  const int64_t chunked = std::min(op.y.rows / kLeastChunkedTokens, sequences);
  if (shape.size != kMaxDeltaHeadSize || op.y.rows <= sequences || chunked == 0) return 0;
  return op.y.rows / kChunkTokens + 2 * chunked;
}

}  // namespace

void encode(Launcher& launcher, const DeltaNet& op) {
  check_tokens("delta_net",
               std::max({op.y.rows, op.sources.cols, op.states.rows, op.intermediates.rows}));
  const DeltaShape shape(op);
  const int64_t chunks = most_chunks(op, shape);
  const auto indices = [](const Tensor& vector) { return vector.row<int32_t>(0); };
  const DeltaArgs args = {
      .shape = shape,
      .qkv = rows_of(op.qkv),
      .z = rows_of(op.z),
      .b = rows_of(op.b),
      .a = rows_of(op.a),
      .taps = rows_of(op.taps),
      .rates = op.rates.row<float>(0),
      .a_bias = op.a_bias.row<float>(0),
      .norm = rows_of(op.norm.weight),
      .eps = op.norm.eps,
      .sigmoid_gate = op.sigmoid_gate,
      .y = rows_of(op.y),
      .tokens = static_cast<int>(op.y.rows),
      .sequences = static_cast<int>(op.sources.cols),
      .query_starts = indices(op.query_starts),
      .states = op.states.row<float>(0),
      .slots = static_cast<int>(op.states.rows),
      .sources = indices(op.sources),
      .targets = indices(op.targets),
      .snapshots = indices(op.snapshots),
      .snapshot_tokens = indices(op.snapshot_tokens),
      .intermediates = indices(op.intermediates),
      .intermediate_rows = static_cast<int>(op.intermediates.rows),
      .intermediate_stride = op.intermediates.stride,
      .chunks = static_cast<int>(chunks),
      .chunk_keys = launcher.take_workspace<ChunkKeys>(chunks * shape.key_heads),
      .chunk_values = launcher.take_workspace<ChunkValues>(chunks * shape.heads)};
  const int64_t heads = op.sources.cols * shape.heads;
  launcher.launch(delta_step_kernel(), {heads, kDeltaThreads}, args);
  if (chunks == 0) return;
  launcher.launch(delta_chunks_kernel(), {chunks * shape.key_heads, kDeltaThreads}, args);
  launcher.launch(delta_scan_kernel(), {heads, kDeltaThreads, kScanSharedBytes}, args);
}

}  // namespace packdot::cuda
