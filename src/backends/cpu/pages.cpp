// The ops on whole compressed pages.
#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/page_reader.h"
#include "core/math.h"
#include "ops/compress.h"

PACKDOT_SIMD_BEGIN

namespace {

/// A reader with the operands of one tile of queries.
struct RunBuffers {
  RunBuffers(const PageRun& run, Workspace& workspace)
      : reader(run.shape, workspace),
        channels(take_vectors(reader.channels(), workspace)),
        tokens(take_vectors(reader.tokens(), workspace)) {}

  PageReader reader;
  Vectors channels;
  Vectors tokens;
};

struct MixBuffers : RunBuffers {
  MixBuffers(const MixPages& op, Workspace& workspace)
      : RunBuffers(op.values, workspace),
        splits(std::min<int64_t>(workspace.threads(), std::ssize(op.values.pages))),
        partials{workspace.shared<float>(op.y.rows * splits * channels.stride), channels.stride} {}

  int64_t splits;    ///< of the pages, among threads
  Vectors partials;  ///< [splits, M]
};

PageBytes page_of(const PageRun& run, int64_t index) {
  const int64_t next = std::min<int64_t>(index + 1, std::ssize(run.pages) - 1);
  return {run.pages[index].row(0), run.pages[next].row(0), run.basis ? run.basis.row(0) : nullptr};
}

int queries_from(int64_t first, const Tensor& y) {
  return static_cast<int>(std::min<int64_t>(kTileRows, y.rows - first));
}

std::string describe(const PageRun& run) {
  Workspace measure(1);
  return PageReader(run.shape, measure).description();
}

}  // namespace

void reserve(const KvCompress& op, Workspace& workspace) {
  workspace.own<float>(CompressTasks(op).page_values());
}

void run(const KvCompress& op, Worker& worker, Workspace& workspace) {
  const CompressTasks tasks(op);
  const std::span values(workspace.own<float>(tasks.page_values()), tasks.page_values());
  for (const int64_t task : worker.share(tasks.count())) {
    const Tensor source = tasks.source(task);
    if (!source) continue;
    copy(row_of(source, 0), row_of(values.data(), source.cols));
    tasks.encode(task, values);
  }
}

void reserve(const ScorePages& op, Workspace& workspace) { RunBuffers(op.keys, workspace); }

std::string details(const ScorePages& op) { return describe(op.keys); }

void run(const ScorePages& op, Worker& worker, Workspace& workspace) {
  const auto [reader, queries, logits] = RunBuffers(op.keys, workspace);
  const int64_t pages = std::ssize(op.keys.pages);
  const int tokens = op.keys.shape.tokens;
  int64_t loaded = -1;
  for (const int64_t task : worker.share(ceil_div(op.y.rows, kTileRows) * pages)) {
    const int64_t first = task / pages * kTileRows;
    const int count = queries_from(first, op.y);
    for (int q = 0; first != loaded && q < count; ++q)
      reader.load_query(row_of(op.q, first + q), 1, queries[q]);
    loaded = first;
    clear(logits, count);
    reader.score(page_of(op.keys, task % pages), tokens, queries, logits, count);
    for (int q = 0; q < count; ++q) {
      copy(row_of(logits[q], tokens), row_of(op.y, first + q).slice(task % pages * tokens, tokens));
    }
  }
}

void reserve(const MixPages& op, Workspace& workspace) { MixBuffers(op, workspace); }

std::string details(const MixPages& op) { return describe(op.values); }

void run(const MixPages& op, Worker& worker, Workspace& workspace) {
  const MixBuffers buffers(op, workspace);
  const Vectors weights = buffers.tokens;
  const int64_t pages = std::ssize(op.values.pages);
  const int64_t splits = buffers.splits;
  const int tokens = op.values.shape.tokens;
  for (const int64_t task : worker.share(ceil_div(op.y.rows, kTileRows) * splits)) {
    const int64_t first = task / splits * kTileRows;
    const int64_t split = task % splits;
    const int count = queries_from(first, op.y);
    const Vectors sums = buffers.partials.from(split * op.y.rows + first);
    clear(sums, count);
    clear(weights, count);
    for (int64_t page = split * pages / splits; page < (split + 1) * pages / splits; ++page) {
      for (int q = 0; q < count; ++q) {
        copy(row_of(op.weights, first + q).slice(page * tokens, tokens),
             row_of(weights[q], tokens));
      }
      buffers.reader.mix(page_of(op.values, page), tokens, weights, sums, count);
    }
    for (int q = 0; q < count; ++q) buffers.reader.restore(sums[q]);
  }
  for (const int64_t m : worker.share(op.y.rows)) {
    for (int64_t d = 0; d < op.y.cols; d += kLanes) {
      Floats sum = op.residual ? row_of(op.residual, m).get(d) : splat(0);
      for (int64_t split = 0; split < splits; ++split)
        sum = sum + load(buffers.partials[split * op.y.rows + m] + d);
      row_of(op.y, m).set(d, sum);
    }
  }
}

PACKDOT_SIMD_END
