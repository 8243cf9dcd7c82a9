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

/// The keys and values that some queries see, as [tokens, D].
struct Seen {
  std::vector<float> keys;
  std::vector<float> values;
};

bool is_selected(const Attention& op, int64_t m, int64_t kv_head, int64_t place) {
  if (!op.selected) return true;
  const int64_t count = op.selected.cols / op.cache.kv_heads;
  const int32_t* list = op.selected.row<int32_t>(m) + kv_head * count;
  return std::find(list, list + count, place) != list + count;
}

Seen visible_tokens(const Attention& op, int64_t m, int64_t kv_head) {
  const KvPages& cache = op.cache;
  const int64_t page_tokens = cache.page_tokens;
  const int64_t s = sequence_of(op.query_starts, m);
  if (s < 0) return {};
  const int64_t length = std::min(index_at(op.lengths, s), op.page_table.cols * page_tokens);
  const int64_t visible = length - (op.causal ? index_at(op.query_starts, s + 1) - 1 - m : 0);

  Seen seen;
  for (int64_t place = 0; place * page_tokens < visible; ++place) {
    if (!is_selected(op, m, kv_head, place)) continue;
    const int64_t exact = op.page_table.row<int32_t>(s)[place];
    const int64_t packed = op.packed_table ? op.packed_table.row<int32_t>(s)[place] : -1;
    const bool has_exact = exact >= 0 && exact < cache.pages();
    const bool has_packed = packed >= 0 && packed < op.packed.keys.rows / cache.kv_heads;
    if (!has_exact && !has_packed) continue;
    const bool recent = (visible - 1) / page_tokens - place <= op.exact_pages;
    const int64_t count = std::min(page_tokens, visible - place * page_tokens) * cache.head_size();
    const auto add = [&](std::vector<float>& to, const Tensor& rows, const Tensor& pages,
                         const PageFormat& format) {
      if (has_exact && (recent || !has_packed)) {
        const std::byte* first = rows.row(cache_row(cache, exact * page_tokens, kv_head));
        for (int64_t i = 0; i < count; ++i) to.push_back(load_float(first, DType::F16, i));
      } else {
        const auto page =
            decode(shape_of(cache, format), pages.row(packed * cache.kv_heads + kv_head));
        to.insert(to.end(), page.begin(), page.begin() + count);
      }
    };
    add(seen.keys, cache.keys, op.packed.keys, op.packed.key_format);
    add(seen.values, cache.values, op.packed.values, op.packed.value_format);
  }
  return seen;
}

void attend(const Attention& op, int64_t m, int64_t head, const Seen& seen) {
  const int64_t size = op.cache.head_size();
  const std::vector<double> query = get_row(op.q.slice_cols(head * size, size), m);

  std::vector<double> scores;
  double top = -HUGE_VAL;
  for (size_t first = 0; first < seen.keys.size(); first += size) {
    scores.push_back(score_scale(op) * dot(query, std::span(seen.keys).subspan(first)));
    top = std::max(top, scores.back());
  }
  double total = 0;
  for (const double score : scores) total += std::exp(score - top);

  std::vector<double> result(size);
  for (size_t t = 0; t < scores.size(); ++t) {
    const double share = std::exp(scores[t] - top) / total;
    for (int64_t d = 0; d < size; ++d) result[d] += share * seen.values[t * size + d];
  }
  set_row(op.y.slice_cols(head * size, size), m, result);
  if (op.lse) set(op.lse, m, head, top + std::log(total));
}

}  // namespace

int64_t sequence_of(const Tensor& query_starts, int64_t m) {
  for (int64_t s = 0; s + 1 < query_starts.cols; ++s) {
    if (m >= index_at(query_starts, s) && m < index_at(query_starts, s + 1)) return s;
  }
  return -1;
}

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
  const int64_t sharing = op.q.cols / op.cache.head_size() / op.cache.kv_heads;
  parallel_for(op.q.rows, 1, threads, [&](int64_t m, int64_t /*end*/) {
    for (int64_t kv_head = 0; kv_head < op.cache.kv_heads; ++kv_head) {
      const Seen seen = visible_tokens(op, m, kv_head);
      for (int64_t i = 0; i < sharing; ++i) attend(op, m, kv_head * sharing + i, seen);
    }
  });
}

}  // namespace packdot::reference
