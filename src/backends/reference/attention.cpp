#include <algorithm>
#include <map>

#include "backends/reference/kernels.h"
#include "core/math.h"
#include "core/parallel.h"
#include "formats/fp4.h"
#include "ops/op.h"

namespace packdot::reference {
namespace {

int64_t cache_row(const KvPages& cache, int64_t slot, int64_t head) {
  const int64_t page = slot / cache.page_tokens;
  return (page * cache.kv_heads + head) * cache.page_tokens + slot % cache.page_tokens;
}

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

/// Some of a page's keys and values, each [tokens, D].
struct Seen {
  std::span<const float> keys;
  std::span<const float> values;
};

/// The pages of one KV head, each decoded when a query first sees it.
class DecodedPages {
 public:
  DecodedPages(const Attention& op, int64_t kv_head) : op_(op), kv_head_(kv_head) {}

  std::vector<Seen> seen_by(int64_t m, int64_t head) {
    const KvPages& cache = op_.cache;
    const int64_t page_tokens = cache.page_tokens;
    const int64_t s = sequence_of(op_.query_starts, m);
    if (s < 0) return {};
    const KeyRun keys = keys_of(op_, s);
    const int64_t visible = visible_keys(op_, s, m, keys.length);

    const int64_t first = op_.window > 0 ? std::max<int64_t>(visible - op_.window, 0) : 0;

    std::vector<Seen> seen;
    for (int64_t place = first / page_tokens; place * page_tokens < visible; ++place) {
      if (!is_selected(op_, m, head, place)) continue;
      const int64_t exact = keys.page(exact_table(op_), place);
      const int64_t packed = op_.packed_table ? keys.page(op_.packed_table, place) : -1;
      const bool has_exact = exact >= 0 && exact < cache.pages();
      const bool has_packed = packed >= 0 && packed < op_.packed.keys.rows / cache.kv_heads;
      if (!has_exact && !has_packed) continue;
      const bool recent = (visible - 1) / page_tokens - place <= op_.exact_pages;
      const Page& page =
          has_exact && (recent || !has_packed) ? exact_page(exact) : packed_page(packed);
      const int64_t start = place * page_tokens, end = std::min(start + page_tokens, visible);
      const size_t size = cache.head_size();
      // Without a mask, a page's keys are one run.
      for (int64_t key = std::max(first, start), count = 0; key < end; key += count) {
        count = op_.mask ? 1 : end - key;
        if (op_.mask && (op_.mask.row<uint32_t>(m)[key / 32] >> key % 32 & 1) == 0) continue;
        const size_t from = (key - start) * size;
        const size_t length = count * size;
        seen.push_back({{&page.keys[from], length}, {&page.values[from], length}});
      }
    }
    return seen;
  }

 private:
  struct Page {
    std::vector<float> keys;
    std::vector<float> values;
  };

  const Page& exact_page(int64_t number) {
    const KvPages& cache = op_.cache;
    const int64_t row = cache_row(cache, number * cache.page_tokens, kv_head_);
    Page& page = exact_[number];
    for (int64_t i = std::ssize(page.keys); i < cache.page_tokens * cache.head_size(); ++i) {
      page.keys.push_back(element(cache, cache.keys, cache.key_scales, row, i));
      page.values.push_back(element(cache, cache.values, cache.value_scales, row, i));
    }
    return page;
  }

  const Page& packed_page(int64_t number) {
    const PackedPages& pool = op_.packed;
    const int64_t row = number * op_.cache.kv_heads + kv_head_;
    Page& page = packed_[number];
    if (page.keys.empty()) {
      page = {decode(shape_of(op_.cache, pool.key_format), pool.keys.row(row)),
              decode(shape_of(op_.cache, pool.value_format), pool.values.row(row))};
    }
    return page;
  }

  const Attention& op_;
  int64_t kv_head_;
  std::map<int64_t, Page> exact_;
  std::map<int64_t, Page> packed_;
};

void attend(const Attention& op, int64_t m, int64_t head, const std::vector<Seen>& seen) {
  const int64_t size = op.cache.head_size();
  const std::vector<double> query = get_row(op.q.slice_cols(head * size, size), m);

  const double scale = double{op.cache.key_tensor_scale} * score_scale(op);
  std::vector<double> shares;
  double top = -HUGE_VAL;
  for (const Seen& page : seen) {
    for (size_t first = 0; first < page.keys.size(); first += size) {
      shares.push_back(dot(query, page.keys.subspan(first)) * scale);
      top = std::max(top, shares.back());
    }
  }
  double total = op.sinks ? std::exp(get(op.sinks, 0, head) - top) : 0;
  for (double& share : shares) total += share = std::exp(share - top);

  std::vector<double> result(size);
  auto share = shares.begin();
  for (const Seen& page : seen) {
    for (size_t first = 0; first < page.values.size(); first += size) {
      add_scaled(result.data(), *share++ / total * op.cache.value_tensor_scale, &page.values[first],
                 size);
    }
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
      for (int64_t d = 0; d < size; ++d) {
        set(cache.keys, row, d, nan_beyond_f16(static_cast<float>(get(op.k, m, head * size + d))));
        set(cache.values, row, d,
            nan_beyond_f16(static_cast<float>(get(op.v, m, head * size + d))));
      }
    }
  }
}

void run(const Attention& op, int threads) {
  const int64_t sharing = op.q.cols / op.cache.head_size() / op.cache.kv_heads;
  constexpr int64_t kRun = 256;  // rows that share the decoding
  const int64_t runs = ceil_div(op.q.rows, kRun);
  parallel_for(runs * op.cache.kv_heads, 1, threads, [&](int64_t task, int64_t /*end*/) {
    const int64_t kv_head = task / runs;
    const int64_t first = task % runs * kRun;
    DecodedPages pages(op, kv_head);
    for (int64_t m = first; m < std::min(first + kRun, op.q.rows); ++m) {
      for (int64_t head = kv_head * sharing; head < (kv_head + 1) * sharing; ++head) {
        attend(op, m, head, pages.seen_by(m, head));
      }
    }
  });
}

}  // namespace packdot::reference
