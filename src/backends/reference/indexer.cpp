#include <algorithm>
#include <unordered_map>

#include "backends/reference/kernels.h"
#include "core/parallel.h"
#include "formats/fp4.h"
#include "formats/index_blocks.h"
#include "formats/scale_grid.h"
#include "ops/index_tasks.h"
#include "ops/op.h"

namespace packdot::reference {
namespace {

constexpr size_t kMostDecodedKeys = 1 << 14;

void run_tasks(const auto& op) {
  for (int64_t task = 0; task < count_tasks(op); ++task) run_task(op, task);
}

std::vector<double> vector_of(const IndexVectors& all, const IndexFormat& format, int64_t row,
                              int64_t head) {
  std::vector<double> values(kIndexSize);
  if (all.fp8) {
    const std::span codes(all.codes.row(row) + head * kIndexSize, kIndexSize);
    std::ranges::transform(codes, values.begin(), e4m3_value);
    return values;
  }
  const ScaleGrid grid(all.scales, format, all.codes.rows);
  const int group = group_size(format.elements);
  for (int first = 0; first < kIndexSize; first += group) {
    const double scale = half_scale(format.elements, grid.scale(row, head, first / group));
    for (int d = first; d < first + group; ++d) {
      values[d] = scale * fp4_level(all.codes.row(row), head * kIndexSize + d);
    }
  }
  return values;
}

/// The keys that have been decoded, by their rows.
using DecodedKeys = std::unordered_map<int64_t, std::vector<double>>;

void score(const BlockScores& op, int64_t m, DecodedKeys& decoded) {
  const int64_t heads = op.q.heads();
  const int64_t sharing = heads / op.index.heads;
  const int64_t blocks = op.y.rows / heads;
  const int64_t s = sequence_of(op.query_starts, m);
  const KeyRun keys = s < 0 ? KeyRun() : keys_of(op, s);
  const int64_t visible =
      s < 0 ? 0 : std::min(visible_keys(op, s, m, keys.length), blocks * kBlockTokens);
  if (op.valid) op.valid.row<int32_t>(0)[m] = static_cast<int32_t>(ceil_div(visible, kBlockTokens));

  std::vector<std::vector<double>> queries(heads);
  for (int64_t head = 0; head < heads; ++head) queries[head] = vector_of(op.q, op.format, m, head);
  const IndexBlocks pool(op.index, op.format);
  std::vector<double> best(op.y.rows, -HUGE_VAL);
  for (int64_t position = 0; position < visible; ++position) {
    const int64_t block = position / kBlockTokens;
    const int64_t page = keys.page(op.ragged.pages, block);
    if (page < 0 || page >= op.index.pages()) continue;
    for (int64_t key_head = 0; key_head < op.index.heads; ++key_head) {
      const int64_t row =
          (page * op.index.heads + key_head) * kBlockTokens + position % kBlockTokens;
      if (decoded.size() >= kMostDecodedKeys) decoded.clear();
      std::vector<double>& key = decoded[row];
      if (key.empty()) key = vector_of(pool[row / kBlockTokens], op.format, row % kBlockTokens, 0);
      for (int64_t head = key_head * sharing; head < (key_head + 1) * sharing; ++head) {
        double& held = best[head * blocks + block];
        held = std::max(held, dot(queries[head], key));
      }
    }
  }
  for (int64_t row = 0; row < op.y.rows; ++row) set(op.y, row, m, best[row]);
}

}  // namespace

void run(const IndexQuantize& op, int /*threads*/) { run_tasks(op); }
void run(const IndexAppend& op, int /*threads*/) { run_tasks(op); }
void run(const ReorderScales& op, int /*threads*/) { run_tasks(op); }

void run(const BlockScores& op, int threads) {
  parallel_for(op.y.cols, 64, threads, [&](int64_t m, int64_t end) {
    for (DecodedKeys decoded; m < end; ++m) score(op, m, decoded);
  });
}

}  // namespace packdot::reference
