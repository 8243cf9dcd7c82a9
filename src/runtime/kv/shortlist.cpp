#include "runtime/kv/shortlist.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "formats/kv/page_data.h"
#include "runtime/kv/steps.h"

namespace packdot::kv {
namespace {

constexpr float kLeast = -std::numeric_limits<float>::infinity();

float envelope(std::span<const float> query, const Statistics& statistics) {
  double sum = 0;
  for (int64_t i = 0; i < statistics.cols; ++i) {
    sum += double{query[i]} * statistics.at(query[i] > 0 ? Statistics::kMax : Statistics::kMin, i);
  }
  return static_cast<float>(sum);
}

float logit_of(std::span<const float> query, const Statistics& statistics, int row) {
  double sum = 0;
  for (int64_t i = 0; i < statistics.cols; ++i) sum += double{query[i]} * statistics.at(row, i);
  return static_cast<float>(sum);
}

/// The logit of a mean of keys is the mean of their logits, so no mean key is ever formed.
float largest_mean(std::span<const float> logits, int most_parts) {
  const int count = static_cast<int>(logits.size());
  const int parts = std::min(most_parts, count);
  float largest = kLeast;
  for (int part = 0; part < parts; ++part) {
    const int first = split_start(count, parts, part);
    const int end = split_start(count, parts, part + 1);
    const double sum = std::accumulate(logits.begin() + first, logits.begin() + end, 0.0);
    largest = std::max(largest, static_cast<float>(sum / (end - first)));
  }
  return largest;
}

float stored_sketch(std::span<const float> query, const KvPageData& page, int size) {
  if (size == 1) return logit_of(query, page.statistics(), Statistics::kMean);
  std::array<float, kMostSketchRows> logits = {};
  const int rows = sketch_rows(page.layout);
  for (int row = 0; row < rows; ++row) {
    logits[row] = logit_of(query, page.statistics(), Statistics::kSketch + row);
  }
  return largest_mean(std::span(logits).first(rows), size);
}

/// Leaves the `count` indices with the highest scores, ascending. The lower index wins a tie.
void keep_best(std::vector<size_t>& indices, size_t count, std::span<const float> scores) {
  if (count >= indices.size()) return;
  // A sum that overflowed both ways is NaN, which would break the ordering.
  const auto rank = [&](size_t i) { return std::pair(-std::max(kLeast, scores[i]), i); };
  std::ranges::nth_element(indices, indices.begin() + static_cast<ptrdiff_t>(count), {}, rank);
  indices.resize(count);
  std::ranges::sort(indices);
}

int64_t end_of(const KvPage& page) { return page.header().token_start + page.tokens(); }

}  // namespace

void Shortlister::score(std::span<const size_t> indices, ReadyLogits& ready) {
  std::vector<KvPage> pages;
  for (const size_t i : indices) {
    if (!ready.contains(i)) pages.push_back(keys_[i]);
  }
  call_.hold(pages);
  const std::vector<float> logits = call_.score({query_}, pages);
  auto next = logits.begin();
  for (const size_t i : indices) {
    if (ready.contains(i)) continue;
    ready[i].assign(next, next + keys_[i].tokens());
    next += keys_[i].tokens();
  }
}

const std::vector<float>& Shortlister::relevance() {
  if (!relevance_.empty()) return relevance_;
  relevance_.resize(keys_.size());
  std::vector<size_t> too_fine;
  for (size_t i = 0; i < keys_.size(); ++i) {
    const KvPageData& page = *keys_[i].data();
    if (rules_.relevance == Relevance::Envelope) {
      relevance_[i] = envelope(query_, page.statistics());
    } else if (rules_.sketch_size <= sketch_rows(page.layout)) {
      relevance_[i] = stored_sketch(query_, page, rules_.sketch_size);
    } else {
      too_fine.push_back(i);
    }
  }
  ReadyLogits scored;
  score(too_fine, scored);
  for (const auto& [i, logits] : scored) relevance_[i] = largest_mean(logits, rules_.sketch_size);
  return relevance_;
}

std::vector<size_t> Shortlister::select(ReadyLogits& ready) {
  const int64_t last = end_of(*std::ranges::max_element(keys_, {}, end_of));
  std::vector<size_t> selected;
  std::vector<size_t> others;
  for (size_t i = 0; i < keys_.size(); ++i) {
    const bool in_window =
        keys_[i].header().token_start < rules_.sink || end_of(keys_[i]) > last - rules_.recent;
    (in_window ? selected : others).push_back(i);
  }
  if (rules_.top_k == 0) return selected.empty() ? others : selected;
  if (rules_.top_k < std::ssize(others)) keep_best(others, rules_.top_k, relevance());
  if (rules_.refine_k > 0 && rules_.refine_k < std::ssize(others)) {
    score(others, ready);
    std::vector<float> peaks(keys_.size());
    for (const size_t i : others) peaks[i] = std::ranges::max(ready[i]);
    keep_best(others, rules_.refine_k, peaks);
  }
  selected.insert(selected.end(), others.begin(), others.end());
  std::ranges::sort(selected);
  return selected;
}

std::vector<float> Shortlister::attend(const HeadPages& head) {
  ReadyLogits ready = head.ready_logits;
  const std::vector<size_t> selected = select(ready);
  HeadPages chosen;
  for (const size_t i : selected) {
    if (ready.contains(i)) chosen.ready_logits[chosen.keys.size()] = std::move(ready[i]);
    chosen.keys.push_back(head.keys[i]);
    chosen.values.push_back(head.values[i]);
  }
  call_.hold(chosen.keys, chosen.ready_logits);
  call_.hold(chosen.values);
  RunningSoftmax softmax({query_});
  softmax.add(call_, chosen);

  std::vector<float> mean(query_.size());
  for (size_t i = 0; rules_.approximate_rest && i < keys_.size(); ++i) {
    if (std::ranges::binary_search(selected, i)) continue;
    const Statistics& statistics = head.values[i].data()->statistics();
    for (int64_t c = 0; c < statistics.cols; ++c) mean[c] = statistics.at(Statistics::kMean, c);
    softmax.add_alike(keys_[i].tokens(), relevance()[i], mean);
  }
  std::vector<float> output;
  softmax.finish(output);
  return output;
}

}  // namespace packdot::kv
