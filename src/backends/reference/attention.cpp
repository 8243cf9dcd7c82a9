#include <algorithm>

#include "backends/reference/kernels.h"
#include "core/parallel.h"
#include "formats/fp4.h"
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

bool is_selected(const Attention& op, int64_t m, int64_t head, int64_t place) {
  if (!op.selected) return true;
  const int64_t count = op.selected.cols / lists_of(op);
  const int64_t sharing = op.q.cols / op.cache.head_size() / lists_of(op);
  const int32_t* list = op.selected.row<int32_t>(m) + head / sharing * count;
  return std::find(list, list + count, place / op.block_pages) != list + count;
}

/// Element `index` of the rows from `row` on, without the tensor scale.
float element(const KvPages& cache, const Tensor& rows, const Tensor& scales, int64_t row,
              int64_t index) {
  if (cache.coding == KvCoding::Float) return load_float(rows.row(row), rows.type, index);
  if (cache.coding == KvCoding::E4m3) return e4m3_value(rows.row(row)[index]);
  return static_cast<float>(fp4_level(rows.row(row), index)) *
         half_scale(Fp4Format::Nvfp4, scales.row(row)[index / group_size(Fp4Format::Nvfp4)]);
}

Seen visible_tokens(const Attention& op, int64_t m, int64_t head, int64_t kv_head) {
  const KvPages& cache = op.cache;
  const int64_t page_tokens = cache.page_tokens;
  const int64_t s = sequence_of(op.query_starts, m);
  if (s < 0) return {};
  const KeyRun keys = keys_of(op, s);
  const int64_t visible = visible_keys(op, s, m, keys.length);

  Seen seen;
  for (int64_t place = 0; place * page_tokens < visible; ++place) {
    if (!is_selected(op, m, head, place)) continue;
    const int64_t exact = keys.page(exact_table(op), place);
    const int64_t packed = op.packed_table ? keys.page(op.packed_table, place) : -1;
    const bool has_exact = exact >= 0 && exact < cache.pages();
    const bool has_packed = packed >= 0 && packed < op.packed.keys.rows / cache.kv_heads;
    if (!has_exact && !has_packed) continue;
    const bool recent = (visible - 1) / page_tokens - place <= op.exact_pages;
    const int64_t count = std::min(page_tokens, visible - place * page_tokens) * cache.head_size();
    const auto add = [&](std::vector<float>& to, const Tensor& rows, const Tensor& scales,
                         const Tensor& pages, const PageFormat& format) {
      if (has_exact && (recent || !has_packed)) {
        const int64_t row = cache_row(cache, exact * page_tokens, kv_head);
        for (int64_t i = 0; i < count; ++i) to.push_back(element(cache, rows, scales, row, i));
      } else {
        const auto page =
            decode(shape_of(cache, format), pages.row(packed * cache.kv_heads + kv_head));
        to.insert(to.end(), page.begin(), page.begin() + count);
      }
    };
    add(seen.keys, cache.keys, cache.key_scales, op.packed.keys, op.packed.key_format);
    add(seen.values, cache.values, cache.value_scales, op.packed.values, op.packed.value_format);
  }
  return seen;
}

void attend(const Attention& op, int64_t m, int64_t head, const Seen& seen) {
  const int64_t size = op.cache.head_size();
  const std::vector<double> query = get_row(op.q.slice_cols(head * size, size), m);

  std::vector<double> scores;
  double top = -HUGE_VAL;
  for (size_t first = 0; first < seen.keys.size(); first += size) {
    const double product = dot(query, std::span(seen.keys).subspan(first));
    scores.push_back(product * op.cache.key_tensor_scale * score_scale(op));
    top = std::max(top, scores.back());
  }
  double total = 0;
  for (const double score : scores) total += std::exp(score - top);

  std::vector<double> result(size);
  for (size_t t = 0; t < scores.size(); ++t) {
    const double share = std::exp(scores[t] - top) / total * op.cache.value_tensor_scale;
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
    Seen seen;
    for (int64_t head = 0; head < sharing * op.cache.kv_heads; ++head) {
      if (op.list_per_head || head % sharing == 0) {
        seen = visible_tokens(op, m, head, head / sharing);
      }
      attend(op, m, head, seen);
    }
  });
}

}  // namespace packdot::reference
