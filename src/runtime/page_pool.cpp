#include "runtime/page_pool.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/check.h"
#include "core/math.h"

namespace packdot {
namespace {

LayerFormats formats_of(const KvOptions& options, int layer) {
  const auto found = std::ranges::find(options.layers, layer, &LayerFormats::layer);
  return found != options.layers.end() ? *found : LayerFormats{layer, options.keys, options.values};
}

/// A shortlist needs the bounds that come with packed pages, even if those hold f16.
bool needs_packed_pages(const KvOptions& options, int layers) {
  for (int layer = 0; layer < layers; ++layer) {
    const LayerFormats formats = formats_of(options, layer);
    if (name_of(formats.keys) != "f16" || name_of(formats.values) != "f16") return true;
  }
  return options.shortlist.pages > 0;
}

int whole_pages(int tokens, const PoolShape& shape) {
  return static_cast<int>(std::min(ceil_div(tokens, kPageTokens), shape.pages));
}

}  // namespace

void check_kv_options(const KvOptions& options, const PoolShape& shape, const Device& device) {
  for (const auto& [name, value] : {std::pair("the exact window", options.window),
                                    {"the exact sink", options.sink},
                                    {"the shortlist", options.shortlist.pages},
                                    {"the shortlist's sink", options.shortlist.sink},
                                    {"the shortlist's window", options.shortlist.recent}}) {
    check(value >= 0, "{} of the KV cache must be at least 0, not {}", name, value);
  }
  for (const LayerFormats& each : options.layers) {
    check(each.layer >= 0 && each.layer < shape.layers,
          "the KV cache has formats for layer {}, but the layers are 0 to {}", each.layer,
          shape.layers - 1);
    check(std::ranges::count(options.layers, each.layer, &LayerFormats::layer) == 1,
          "the KV cache has formats for layer {} twice", each.layer);
  }
  if (!needs_packed_pages(options, shape.layers)) return;
  const PagePool trial(device, {shape.layers, 1, shape.head_size, 1}, options);
  const Buffer index = device.allocate(DType::I32, 1, 1);
  for (int layer = 0; layer < shape.layers; ++layer) {
    device.describe(KvCompress{trial.exact(layer), trial.packed(layer), index, index});
  }
}

PageNumbers::PageNumbers(int64_t count) : holders_(count), free_(count) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

int32_t PageNumbers::take() {
  check(!free_.empty(), "the KV cache is full: all {} pages are in use", count());
  const int32_t page = free_.back();
  free_.pop_back();
  return share(page);
}

int32_t PageNumbers::share(int32_t page) {
  if (page >= 0) ++holders_[page];
  return page;
}

void PageNumbers::release(int32_t& page) noexcept {
  // The free list once held every page, so this never allocates.
  if (page >= 0 && --holders_[page] == 0) free_.push_back(page);
  page = -1;
}

PagePool::PagePool(const Device& device, const PoolShape& shape, const KvOptions& options)
    : shape_(shape),
      window_pages_(whole_pages(options.window, shape)),
      sink_pages_(whole_pages(options.sink, shape)) {
  const int64_t pages = shape.pages * shape.sequences;
  const int64_t page_rows = int64_t{shape.kv_heads} * kPageTokens;
  const int64_t most_pages = std::numeric_limits<int32_t>::max() / page_rows;
  check(pages <= most_pages, "a KV cache of {} tokens is above the limit of {}",
        pages * kPageTokens, most_pages * kPageTokens);

  const auto bytes = [&](const PageFormat& format) {
    return page_bytes({format, kPageTokens, shape.head_size});
  };
  const int64_t bounds = options.shortlist.pages > 0 ? 2 * shape.head_size : 0;
  packed_memory_.resize(needs_packed_pages(options, shape.layers) ? shape.layers : 0);
  for (int layer = 0; layer < std::ssize(packed_memory_); ++layer) {
    const auto [_, keys, values] = formats_of(options, layer);
    packed_memory_[layer].pages = {.key_format = keys, .value_format = values};
    packed_page_bytes_ += shape.kv_heads * (bytes(keys) + bytes(values) + 2 * bounds);
  }
  // A sequence also holds the page being filled and, in a pass, those that its tokens reach into.
  const int64_t passing =
      shape.pass_tokens / kPageTokens + std::min(shape.sequences, shape.pass_tokens);
  const int64_t exact_pages = std::min(pages, (resting_pages() + 1) * shape.sequences + passing);
  try {
    exact_memory_ =
        device.allocate(DType::F16, 2 * exact_pages * page_rows * shape.layers, shape.head_size);
    for (PackedLayer& layer : packed_memory_) {
      // A head's keys and values lie together, in the order in which attention reads them.
      const int64_t keys = bytes(layer.pages.key_format);
      const int64_t values = bytes(layer.pages.value_format);
      layer.memory = device.allocate(DType::U8, pages * shape.kv_heads, keys + values);
      layer.pages.keys = layer.memory.tensor().slice_cols(0, keys);
      layer.pages.values = layer.memory.tensor().slice_cols(keys, values);
      if (bounds > 0) layer.bounds = device.allocate(DType::F16, pages * shape.kv_heads, bounds);
      layer.pages.bounds = layer.bounds;
    }
  } catch (const Error& error) {
    fail("a KV cache of {} tokens, at {} bytes each, does not fit; use a shorter context ({})",
         pages * kPageTokens, bytes_per_token(), error.what());
  }
  exact_ = PageNumbers(exact_pages);
  packed_ = PageNumbers(compresses() ? pages : 0);
}

KvPages PagePool::exact(int layer) const {
  const int64_t rows = exact_.count() * shape_.kv_heads * kPageTokens;
  const Tensor both = exact_memory_.tensor().slice_rows(2 * rows * layer, 2 * rows);
  return {both.slice_rows(0, rows), both.slice_rows(rows, rows), shape_.kv_heads, kPageTokens};
}

PackedPages PagePool::packed(int layer) const {
  return compresses() ? packed_memory_[layer].pages : PackedPages();
}

int64_t PagePool::resting_pages() const {
  return compresses() ? std::min<int64_t>(shape_.pages, sink_pages_ + window_pages_) : shape_.pages;
}

size_t PagePool::bytes_of(int64_t exact_pages, int64_t packed_pages) const {
  const int64_t values = int64_t{2} * shape_.layers * shape_.kv_heads * shape_.head_size;
  return exact_pages * kPageTokens * values * size_of(DType::F16) +
         packed_pages * packed_page_bytes_;
}

size_t PagePool::bytes_per_token() const {
  return bytes_of(resting_pages(), shape_.pages - sink_pages_) / (shape_.pages * kPageTokens);
}

size_t PagePool::bytes_in_use() const {
  return bytes_of(exact_.count() - exact_.unused(), packed_.count() - packed_.unused());
}

PageList::PageList(std::shared_ptr<PagePool> pool) : pool_(std::move(pool)) { ++pool_->lists_; }

PageList::PageList(const PageList& other, int64_t tokens) : PageList(other.pool_) {
  const int64_t pages = std::min(tokens, other.tokens_) / kPageTokens;
  exact_.reserve(pages);
  packed_.reserve(pages);
  for (int64_t place = 0; place < pages; ++place) {
    exact_.push_back(pool_->exact_.share(other.exact_[place]));
    packed_.push_back(pool_->packed_.share(other.packed_[place]));
  }
  tokens_ = pages * kPageTokens;
}

PageList::~PageList() {
  truncate(0);
  --pool_->lists_;
}

void PageList::grow(int64_t count) {
  const int64_t tokens = tokens_ + count;
  const int64_t pages = ceil_div(tokens, kPageTokens);
  try {
    packed_.resize(pages, -1);
    exact_.resize(pages, -1);
    for (int64_t place = tokens_ / kPageTokens; place < pages; ++place) {
      if (exact_[place] < 0) exact_[place] = pool_->exact_.take();
      if (pool_->compresses() && place >= pool_->sink_pages_ && place < tokens / kPageTokens) {
        packed_[place] = pool_->packed_.take();
      }
    }
  } catch (...) {
    truncate(tokens_);
    throw;
  }
  tokens_ = tokens;
}

void PageList::retire() noexcept {
  // Earlier pages were given up by earlier calls.
  for (int64_t place = tokens_ / kPageTokens - pool_->window_pages_ - 1;
       place >= 0 && exact_[place] >= 0 && packed_[place] >= 0; --place) {
    pool_->exact_.release(exact_[place]);
  }
}

void PageList::truncate(int64_t tokens) noexcept {
  tokens_ = std::min(tokens, tokens_);
  const int64_t full = tokens_ / kPageTokens;
  if (tokens_ % kPageTokens != 0 && (exact_[full] < 0 || pool_->exact_.is_shared(exact_[full]))) {
    tokens_ = full * kPageTokens;
  }
  const int64_t pages = ceil_div(tokens_, kPageTokens);
  for (int64_t place = std::ssize(exact_) - 1; place >= full; --place) {
    if (place >= pages) pool_->exact_.release(exact_[place]);
    pool_->packed_.release(packed_[place]);
  }
  exact_.resize(pages);
  packed_.resize(pages);
}

}  // namespace packdot
