#include "runtime/pool_plan.h"

#include <algorithm>

#include "core/math.h"

namespace packdot {
namespace {

int whole_pages(int tokens, const PoolShape& shape) {
  return static_cast<int>(std::min(ceil_div(tokens, kPageTokens), shape.pages));
}

int64_t kept_pages_of(const PoolShape& shape) {
  if (shape.sliding_window == 0) return shape.pages;
  return std::min(ceil_div(shape.sliding_window - 1, kPageTokens) + kPagesForCuts, shape.pages);
}

}  // namespace

bool is_exact(const PageFormat& keys, const PageFormat& values) {
  return name_of(keys) == "f16" && name_of(values) == "f16";
}

bool has_compressed_layer(const KvOptions& options, int layers) {
  for (int layer = 0; layer < layers; ++layer) {
    const LayerFormats formats = formats_of(options, layer);
    if (!is_exact(formats.keys, formats.values)) return true;
  }
  return false;
}

PoolPlan::PoolPlan(const PoolShape& shape, const KvOptions& options)
    : float_index(shape.own_index.heads > 0 && !options.fp4_index),
      window_pages(whole_pages(options.window, shape)),
      sink_pages(whole_pages(options.sink, shape)),
      bounds(options.shortlist.pages > 0 ? 2 * shape.head_size : 0),
      kept_pages(kept_pages_of(shape)),
      resting_pages(kept_pages),
      exact_page_bytes(static_cast<size_t>(shape.sides()) * shape.layers * shape.kv_heads *
                       shape.head_size * kPageTokens * size_of(DType::F16)) {
  // A shortlist needs the bounds that come with packed pages, even if those hold f16.
  if (bounds > 0 || has_compressed_layer(options, shape.layers)) {
    resting_pages = std::min<int64_t>(kept_pages, sink_pages + window_pages);
    for (int layer = 0; layer < shape.layers; ++layer) {
      const auto [_, keys, values, kv_head] = formats_of(options, layer);
      packed_page_bytes +=
          shape.kv_heads * (page_bytes({keys, kPageTokens, shape.head_size}) +
                            page_bytes({values, kPageTokens, shape.head_size}) + 2 * bounds);
    }
  }
  if (options.sparse > 0 || shape.own_index.heads > 0) {
    index_page_bytes = static_cast<size_t>(shape.layers) * shape.index_heads() * kBlockTokens *
                       (float_index ? shape.own_index.head_size * size_of(DType::F16)
                                    : kIndexBytes + scales_per_vector(kIndexFormat.elements));
  }

  // A sequence also holds the page or block being filled and, in a pass, the pages that its tokens
  // reach into.
  const int64_t all = shape.budget > 0 ? shape.budget : shape.pages * shape.sequences;
  const int64_t filling = indexes() ? kBlockPages : 1;
  const int64_t passing =
      shape.pass_tokens / kPageTokens + std::min(shape.sequences, shape.pass_tokens);
  const auto with_passing = [&](int64_t resting) {
    return std::min(all, (resting + filling) * shape.sequences + passing);
  };
  exact_pages = with_passing(resting_pages);
  packed_pages = compresses() ? with_passing(kept_pages) : 0;
  index_pages = indexes() ? std::min(ceil_div(shape.pages, kBlockPages) * shape.sequences,
                                     all / kBlockPages + shape.sequences)
                          : 0;
}

}  // namespace packdot
