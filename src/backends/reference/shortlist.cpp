#include <algorithm>

#include "backends/reference/kernels.h"

namespace packdot::reference {
namespace {

double relevance(const PageRelevance& op, int64_t m, int64_t kv_head, int64_t page) {
  if (page < 0 || page >= op.bounds.rows / op.kv_heads) return HUGE_VAL;
  const int64_t size = op.bounds.cols / 2;
  const int64_t width = op.q.cols / op.kv_heads;
  double sum = 0;
  for (int64_t col = kv_head * width; col < (kv_head + 1) * width; ++col) {
    const double q = get(op.q, m, col);
    sum += q * get(op.bounds, page * op.kv_heads + kv_head, col % size + (q > 0 ? size : 0));
  }
  return sum;
}

}  // namespace

void run(const PageRelevance& op, int /*threads*/) {
  const int64_t places = op.page_table.cols;
  for (int64_t m = 0; m < op.q.rows; ++m) {
    const int64_t s = sequence_of(op.query_starts, m);
    for (int64_t place = 0; place < std::min(places, index_at(op.valid, m)); ++place) {
      const int64_t page = s < 0 ? -1 : op.page_table.row<int32_t>(s)[place];
      for (int64_t head = 0; head < op.kv_heads; ++head) {
        set(op.y, head * places + place, m, relevance(op, m, head, page));
      }
    }
  }
}

void run(const TopBlocks& op, int /*threads*/) {
  const int64_t blocks = op.scores.rows / op.heads;
  const int64_t k = op.y.cols / op.heads;
  for (int64_t m = 0; m < op.y.rows; ++m) {
    const int64_t valid = op.valid ? std::clamp<int64_t>(index_at(op.valid, m), 0, blocks) : blocks;
    for (int64_t head = 0; head < op.heads; ++head) {
      const auto rank = [&](int32_t block) {
        if (block < op.force_begin || block >= valid - op.force_end) return std::pair(true, 0.0);
        const double score = get(op.scores, head * blocks + block, m);
        return std::pair(false, std::isnan(score) ? -HUGE_VAL : score);
      };
      std::vector<int32_t> order(valid);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, std::greater(), rank);
      order.resize(std::min(k, valid));
      std::ranges::sort(order);
      order.resize(k, -1);
      std::ranges::copy(order, op.y.row<int32_t>(m) + head * k);
    }
  }
}

}  // namespace packdot::reference
