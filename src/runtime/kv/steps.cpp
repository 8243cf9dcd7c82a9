#include "runtime/kv/steps.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "runtime/kv/trace.h"

namespace packdot::kv {
namespace {

std::span<float> row_of(std::span<float> matrix, size_t rows, size_t row) {
  const size_t cols = matrix.size() / rows;
  return matrix.subspan(row * cols, cols);
}

/// Replaces each logit by exp(logit - peak), and returns their sum.
double exponentiate(std::span<float> logits, float peak) {
  double total = 0;
  for (float& logit : logits) total += logit = std::exp(logit - peak);
  return total;
}

}  // namespace

void attend_head(PageCall& call, QueryRows queries, const HeadPages& head,
                 AttentionResult& result) {
  std::vector<float> weights = call.score(queries, head.keys, head.ready_logits);
  result.logits.insert(result.logits.end(), weights.begin(), weights.end());
  {
    const StageScope scope(call.counts(), &KvTrace::softmax, std::ssize(head.keys));
    for (int64_t query = 0; query < queries.rows; ++query) {
      const std::span<float> row = row_of(weights, queries.rows, query);
      const auto total = static_cast<float>(exponentiate(row, std::ranges::max(row)));
      for (float& weight : row) weight /= total;
    }
  }
  result.weights.insert(result.weights.end(), weights.begin(), weights.end());
  result.output.resize(result.output.size() + queries.values.size());
  call.mix({weights, queries.rows}, head.values,
           std::span(result.output).last(queries.values.size()));
}

RunningSoftmax::RunningSoftmax(QueryRows queries)
    : queries_(queries),
      peaks_(queries.rows, std::numeric_limits<float>::lowest()),
      totals_(queries.rows),
      sums_(queries.values.size()) {}

void RunningSoftmax::add(PageCall& call, const HeadPages& head) {
  for (size_t first = 0; first < head.keys.size(); first += kMostRunPages) {
    const size_t count = std::min(kMostRunPages, head.keys.size() - first);
    std::vector<float> weights =
        call.score(queries_, Pages(head.keys).subspan(first, count), head.ready_logits, first);
    {
      const StageScope scope(call.counts(), &KvTrace::softmax, static_cast<int64_t>(count));
      for (size_t query = 0; query < peaks_.size(); ++query) {
        const std::span<float> row = row_of(weights, peaks_.size(), query);
        raise_peak(query, std::ranges::max(row));
        totals_[query] += exponentiate(row, peaks_[query]);
      }
    }
    call.mix({weights, queries_.rows}, Pages(head.values).subspan(first, count), sums_);
  }
}

void RunningSoftmax::add_alike(int tokens, float logit, std::span<const float> value) {
  raise_peak(0, logit);
  const float weight = static_cast<float>(tokens) * std::exp(logit - peaks_[0]);
  totals_[0] += weight;
  for (size_t i = 0; i < value.size(); ++i) sums_[i] += weight * value[i];
}

void RunningSoftmax::finish(std::vector<float>& output) const {
  // The peak itself adds 1 to each total, so none is zero.
  const size_t cols = sums_.size() / totals_.size();
  for (size_t i = 0; i < sums_.size(); ++i) {
    output.push_back(static_cast<float>(sums_[i] / totals_[i / cols]));
  }
}

void RunningSoftmax::raise_peak(size_t query, float logit) {
  if (logit <= peaks_[query]) return;
  const float factor = std::exp(peaks_[query] - logit);
  peaks_[query] = logit;
  totals_[query] *= factor;
  for (float& sum : row_of(sums_, peaks_.size(), query)) sum *= factor;
}

}  // namespace packdot::kv
