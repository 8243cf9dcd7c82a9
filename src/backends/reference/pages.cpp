#include "backends/reference/kernels.h"
#include "formats/kv/decode.h"
#include "ops/compress.h"

namespace packdot::reference {
namespace {

/// The run's pages as [tokens, head_size].
std::vector<float> decode(const PageRun& run) {
  std::vector<float> rows;
  for (const Tensor& page : run.pages) {
    const auto more =
        reference::decode(run.shape, page.row(0), run.basis ? run.basis.row(0) : nullptr);
    rows.insert(rows.end(), more.begin(), more.end());
  }
  return rows;
}

}  // namespace

std::vector<float> decode(const PageShape& shape, const std::byte* page,
                          const std::byte* shared_basis) {
  std::vector<float> values(int64_t{shape.tokens} * shape.head_size);
  kv::decode_page({kv::PageLayout(shape), page, shared_basis}, values);
  return values;
}

void run(const KvCompress& op, int /*threads*/) {
  const CompressTasks tasks(op);
  std::vector<float> values(tasks.page_values());
  for (int64_t task = 0; task < tasks.count(); ++task) {
    const Tensor source = tasks.source(task);
    if (!source) continue;
    for (int64_t i = 0; i < source.cols; ++i) values[i] = static_cast<float>(get(source, 0, i));
    tasks.encode(task, values);
  }
}

void run(const ScorePages& op, int /*threads*/) {
  const std::vector<float> keys = decode(op.keys);
  for (int64_t m = 0; m < op.q.rows; ++m) {
    const std::vector<double> query = get_row(op.q, m);
    for (int64_t t = 0; t < op.y.cols; ++t) {
      set(op.y, m, t, dot(query, std::span(keys).subspan(t * op.q.cols)));
    }
  }
}

void run(const MixPages& op, int /*threads*/) {
  const std::vector<float> values = decode(op.values);
  for (int64_t m = 0; m < op.y.rows; ++m) {
    std::vector<double> sums =
        op.residual ? get_row(op.residual, m) : std::vector<double>(op.y.cols);
    for (int64_t t = 0; t < op.weights.cols; ++t) {
      const double weight = get(op.weights, m, t);
      for (int64_t d = 0; d < op.y.cols; ++d) sums[d] += weight * values[t * op.y.cols + d];
    }
    set_row(op.y, m, sums);
  }
}

}  // namespace packdot::reference
