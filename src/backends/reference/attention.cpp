#include <algorithm>

#include "backends/reference/kernels.h"
#include "core/parallel.h"
#include "ops/op.h"

namespace packdot::reference {
namespace {

int64_t cache_row(const KvPages& cache, int64_t slot, int64_t head) {
  const int64_t page = slot / cache.page_tokens;
  return (page * cache.kv_heads + head) * cache.page_tokens + slot % cache.page_tokens;
}

/// The cache slots that row `m` attends to.
std::vector<int64_t> visible_slots(const Attention& op, int64_t m) {
  const int64_t page_tokens = op.cache.page_tokens;
  std::vector<int64_t> slots;
  for (int64_t s = 0; s < op.page_table.rows; ++s) {
    const int64_t end = index_at(op.query_starts, s + 1);
    if (m < index_at(op.query_starts, s) || m >= end) continue;
    const int64_t length = std::min(index_at(op.lengths, s), op.page_table.cols * page_tokens);
    const int64_t later_queries = op.causal ? end - 1 - m : 0;
    for (int64_t t = 0; t < length - later_queries; ++t) {
      const int64_t page = op.page_table.row<int32_t>(s)[t / page_tokens];
      if (page >= 0 && page < op.cache.pages())
        slots.push_back(page * page_tokens + t % page_tokens);
    }
    break;
  }
  return slots;
}

void attend(const Attention& op, int64_t m, int64_t head, std::span<const int64_t> slots) {
  const KvPages& cache = op.cache;
  const int64_t size = cache.head_size();
  const int64_t kv_head = head / (op.q.cols / size / cache.kv_heads);
  const std::vector<double> query = get_row(op.q.slice_cols(head * size, size), m);

  std::vector<double> scores;
  double top = -HUGE_VAL;
  for (const int64_t slot : slots) {
    const std::vector<double> key = get_row(cache.keys, cache_row(cache, slot, kv_head));
    scores.push_back(score_scale(op) * dot(query, key));
    top = std::max(top, scores.back());
  }
  double total = 0;
  for (const double score : scores) total += std::exp(score - top);

  std::vector<double> result(size);
  for (size_t t = 0; t < slots.size(); ++t) {
    const double share = std::exp(scores[t] - top) / total;
    const int64_t row = cache_row(cache, slots[t], kv_head);
    for (int64_t d = 0; d < size; ++d) result[d] += share * get(cache.values, row, d);
  }
  set_row(op.y.slice_cols(head * size, size), m, result);
  if (op.lse) set(op.lse, m, head, top + std::log(total));
}

}  // namespace

void run(const KvAppend& op, int /*threads*/) {
  const KvPages& cache = op.cache;
  const int64_t size = cache.head_size();
  for (int64_t m = 0; m < op.k.rows; ++m) {
    const int64_t slot = index_at(op.slots, m);
    if (slot < 0 || slot >= cache.pages() * cache.page_tokens) continue;
    for (int64_t head = 0; head < cache.kv_heads; ++head) {
      const int64_t row = cache_row(cache, slot, head);
      set_row(cache.keys, row, get_row(op.k.slice_cols(head * size, size), m));
      set_row(cache.values, row, get_row(op.v.slice_cols(head * size, size), m));
    }
  }
}

void run(const Attention& op, int threads) {
  const int64_t heads = op.q.cols / op.cache.head_size();
  parallel_for(op.q.rows, 1, threads, [&](int64_t m, int64_t /*end*/) {
    const std::vector<int64_t> slots = visible_slots(op, m);
    for (int64_t head = 0; head < heads; ++head) attend(op, m, head, slots);
  });
}

}  // namespace packdot::reference
