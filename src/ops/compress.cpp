#include "ops/compress.h"

#include <algorithm>

#include "core/floats.h"
#include "formats/kv/encode.h"
#include "formats/quantizers.h"
#include "ops/op.h"

namespace packdot {
namespace {

bool of_keys(int64_t task) { return task % 2 == 0; }

/// A page of NaN gets the widest bounds, so that no shortlist passes it over.
void store_bounds(std::span<const float> keys, int64_t size, std::byte* bounds) {
  const bool finite = std::isfinite(largest_magnitude(keys));
  std::array<float, kMaxHeadSize> least;
  std::array<float, kMaxHeadSize> greatest;
  std::copy_n(keys.begin(), size, least.begin());
  std::copy_n(keys.begin(), size, greatest.begin());
  for (size_t first = size; first < keys.size(); first += size) {
    for (int64_t d = 0; d < size; ++d) {
      least[d] = std::min(least[d], keys[first + d]);
      greatest[d] = std::max(greatest[d], keys[first + d]);
    }
  }
  for (int64_t d = 0; d < size; ++d) {
    store_float(bounds, DType::F16, d, finite ? least[d] : -kF16Max);
    store_float(bounds, DType::F16, size + d, finite ? greatest[d] : kF16Max);
  }
}

}  // namespace

CompressTasks::CompressTasks(const KvCompress& op)
    : op_(op),
      layouts_{kv::PageLayout(shape_of(op.cache, op.packed.key_format)),
               kv::PageLayout(shape_of(op.cache, op.packed.value_format))} {}

int64_t CompressTasks::row_in(const Tensor& indices, int64_t pages, int64_t task) const {
  const int64_t heads = op_.cache.kv_heads;
  const int64_t page = indices.row<int32_t>(0)[task / 2 / heads];
  return page < 0 || page >= pages ? -1 : page * heads + task / 2 % heads;
}

int64_t CompressTasks::target_row(int64_t task) const {
  return row_in(op_.targets, op_.packed.keys.rows / op_.cache.kv_heads, task);
}

Tensor CompressTasks::source(int64_t task) const {
  const KvPages& cache = op_.cache;
  const int64_t row = row_in(op_.sources, cache.pages(), task);
  if (row < 0 || target_row(task) < 0) return {};
  const Tensor& pool = of_keys(task) ? cache.keys : cache.values;
  return {pool.row(row * cache.page_tokens), DType::F16, 1, page_values()};
}

void CompressTasks::encode(int64_t task, std::span<const float> values) const {
  const PackedPages& packed = op_.packed;
  const int64_t row = target_row(task);
  const Tensor& pool = of_keys(task) ? packed.keys : packed.values;
  kv::encode_page(layouts_[task % 2], values, pool.row(row));
  if (of_keys(task) && packed.bounds) {
    store_bounds(values, op_.cache.head_size(), packed.bounds.row(row));
  }
}

}  // namespace packdot
