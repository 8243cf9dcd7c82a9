#include "backends/webgpu/recorder.h"

namespace packdot::webgpu {

void encode(Recorder& recorder, const PageRelevance& op) {
  for (const Run& run : recorder.runs(op.q.rows, {op.q})) {
    recorder.dispatch_threads(Kernel("page_relevance", 128)
                                  .reads("q", run.rows(op.q))
                                  .reads("bounds", op.bounds)
                                  .reads("table", op.page_table)
                                  .reads("query_starts", op.query_starts)
                                  .reads("valid", run.cols(op.valid))
                                  .writes("y", run.cols(op.y))
                                  .pass("kv_heads", op.kv_heads)
                                  .pass("first_row", run.first),
                              run.count * op.y.rows);
  }
}

void encode(Recorder& recorder, const TopBlocks& op) {
  const int64_t blocks = op.scores.rows / op.heads;
  const int64_t k = op.y.cols / op.heads;
  const int64_t together =
      std::max<int64_t>(recorder.rows_that_fit({op.scores}) / std::max<int64_t>(blocks, 1), 1);
  for (int64_t first = 0; first < op.heads; first += together) {
    const int64_t heads = std::min(together, op.heads - first);
    recorder.dispatch(Kernel("top_blocks", 256)
                          .reads("scores", op.scores.slice_rows(first * blocks, heads * blocks))
                          .reads("valid", op.valid)
                          .writes("y", op.y.slice_cols(first * k, heads * k))
                          .pass("blocks", blocks)
                          .pass("k", k)
                          .pass("force_begin", op.force_begin)
                          .pass("force_end", op.force_end),
                      heads * op.y.rows);
  }
}

}  // namespace packdot::webgpu
