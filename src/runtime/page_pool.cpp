#include "runtime/page_pool.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <set>

#include "core/check.h"
#include "core/math.h"
#include "core/sizes.h"

namespace packdot {
namespace {

constexpr int64_t kLeastSpare = 16;

void warn_of_idle_options(const KvOptions& options, const PoolShape& shape) {
  const Shortlist& shortlist = options.shortlist;
  if (shortlist.pages == 0 &&
      (shortlist.sink != Shortlist().sink || shortlist.recent != Shortlist().recent)) {
    warn("--shortlist-sink and --shortlist-recent do nothing without --shortlist");
  }
  if (has_compressed_layer(options, shape.layers)) {
    // The page that a token is in is read as f16 too.
    const PoolPlan plan(shape, options);
    if (plan.sink_pages + plan.window_pages + 1 < shape.pages) return;
    warn("the format of the KV cache (--kv) does nothing: {} tokens are all read as f16",
         shape.pages * kPageTokens);
  } else if (is_exact(options.keys, options.values)) {
    for (const auto& [given, name] :
         {std::pair(options.window > 0, "window (--kv-window) does"),
          {options.sink > 0 && shortlist.pages == 0, "sink (--kv-sink) does"},
          {!options.layers.empty(), "exact layers (--kv-exact-layers) do"}}) {
      if (given) warn("the KV cache is all f16, so its {} nothing", name);
    }
  }
}

void check_sparse(const KvOptions& options, const PoolShape& shape, const Device& device) {
  check(options.shortlist.pages == 0, "the KV cache cannot be both sparse and shortlisted");
  check(shape.head_size <= 2 * kIndexSize,
        "sparse attention (--sparse) takes heads of up to {}, not {}", 2 * kIndexSize,
        shape.head_size);
  const PagePool trial(device, {1, 1, shape.head_size, 1}, {.sparse = options.sparse});
  const Buffer key = device.allocate(DType::F32, 1, shape.head_size);
  const Buffer slot = device.allocate(DType::I32, 1, 1);
  device.describe(IndexAppend{key, slot, trial.index(0), kIndexFormat});
}

}  // namespace

void check_capacity(int context, int sequences, int batch_tokens) {
  check_count("the context", context, 1 << 24);  // positions are exact in f32 up to here
  check_count("the number of sequences", sequences, 1 << 16);
  check_count("the number of tokens in a batch", batch_tokens, 1 << 16);
}

void check_kv_values(const KvOptions& options, int layers) {
  for (const auto& [name, value] : {std::pair("the exact window", options.window),
                                    {"the exact sink", options.sink},
                                    {"the shortlist", options.shortlist.pages},
                                    {"the shortlist's sink", options.shortlist.sink},
                                    {"the shortlist's window", options.shortlist.recent},
                                    {"the number of sparse blocks", options.sparse}}) {
    check(value >= 0, "{} of the KV cache must be at least 0, not {}", name, value);
  }
  std::set<std::pair<int, std::optional<int>>> places;
  for (const LayerFormats& each : options.layers) {
    check(each.layer >= 0 && each.layer < layers,
          "the KV cache has formats for layer {}, but the layers are 0 to {}", each.layer,
          layers - 1);
    check(places.emplace(each.layer, each.kv_head).second,
          "the KV cache has formats for layer {} twice", each.layer);
  }
}

void check_kv_options(const KvOptions& options, const PoolShape& shape, const Device& device) {
  check_kv_values(options, shape.layers);
  if (options.sparse > 0) check_sparse(options, shape, device);
  if (const IndexSpec& own = shape.own_index; own.heads > 0 && options.fp4_index) {
    check(own.pooled == 0 && own.head_size <= kIndexSize,
          "an FP4 index (--fp4-index) needs heads of up to {} that score a block by its best key, "
          "which this model does not have",
          kIndexSize);
  }
  warn_of_idle_options(options, shape);
  if (!PoolPlan(shape, options).compresses()) return;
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
  if (free_.empty())
    throw OutOfMemory(fmt::format("the KV cache is full: all {} pages are in use", count()));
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
    : device_(device), shape_(shape), plan_(shape, options) {
  const int64_t pages = std::max(plan_.exact_pages, plan_.packed_pages);
  check(pages <= shape.most_pages(), "a KV cache of {} tokens is above the limit of {}",
        pages * kPageTokens, shape.most_pages() * kPageTokens);

  const auto bytes = [&](const PageFormat& format) {
    return page_bytes({format, kPageTokens, shape.head_size});
  };
  packed_memory_.resize(compresses() ? shape.layers : 0);
  for (int layer = 0; layer < std::ssize(packed_memory_); ++layer) {
    const auto [_, keys, values, kv_head] = formats_of(options, layer);
    packed_memory_[layer].pages = {.key_format = keys, .value_format = values};
  }
  const int64_t exact_rows = plan_.exact_pages * shape.kv_heads * kPageTokens;
  const int64_t packed_rows = plan_.packed_pages * shape.kv_heads;
  const int64_t index_rows = plan_.index_pages * shape.layers * shape.index_heads() * kBlockTokens;
  try {
    // WebGPU's buffers are limited, on some devices to 256 MiB.
    exact_memory_.resize(device.uses_handles() ? shape.layers : 1);
    const int64_t rows = shape.sides() * exact_rows * shape.layers / std::ssize(exact_memory_);
    for (Buffer& memory : exact_memory_) memory = device.reserve(DType::F16, rows, shape.head_size);
    for (PackedLayer& layer : packed_memory_) {
      // A head's keys and values lie together, in the order in which attention reads them.
      const int64_t keys = bytes(layer.pages.key_format);
      const int64_t values = bytes(layer.pages.value_format);
      layer.memory = device.reserve(DType::U8, packed_rows, keys + values);
      layer.pages.keys = layer.memory.tensor().slice_cols(0, keys);
      layer.pages.values = layer.memory.tensor().slice_cols(keys, values);
      if (plan_.bounds > 0) layer.bounds = device.reserve(DType::F16, packed_rows, plan_.bounds);
      layer.pages.bounds = layer.bounds;
    }
    if (plan_.float_index) {
      index_codes_ = device.reserve(DType::F16, index_rows, shape.own_index.head_size);
    } else if (indexes()) {
      index_codes_ = device.reserve(DType::U8, index_rows, kIndexBytes);
      index_scales_ =
          device.reserve(DType::U8, index_rows, scales_per_vector(kIndexFormat.elements));
    }
  } catch (const Error& error) {
    exact_memory_.clear();
    for (PackedLayer& layer : packed_memory_) layer = {};
    const uint64_t tokens = shape.pages * kPageTokens;
    const uint64_t per_token = bytes_per_token() * shape.sequences;
    // A tenth is left for activations and page tables.
    const uint64_t fit = device.free_memory().value_or(UINT64_MAX) / 10 * 9 / per_token;
    fail_like(error, "a KV cache for {} tokens takes {}; {} ({})", tokens * shape.sequences,
              readable_size(tokens * per_token),
              fit < tokens ? fmt::format("a context of about {} would fit", fit)
                           : "use a shorter context",
              error.what());
  }
  exact_ = PageNumbers(plan_.exact_pages);
  packed_ = PageNumbers(plan_.packed_pages);
  index_ = PageNumbers(plan_.index_pages);
  list_arrays();
}

void PagePool::list_arrays() {
  const auto add = [](Backing& backing, std::initializer_list<Tensor> arrays) {
    std::ranges::copy_if(arrays, std::back_inserter(backing.arrays),
                         [](const Tensor& array) { return static_cast<bool>(array); });
  };
  for (int layer = 0; layer < shape_.layers; ++layer) {
    add(exact_backing_,
        {exact(layer).keys, shape_.values_are_keys ? Tensor() : exact(layer).values});
    if (indexes()) add(index_backing_, {index(layer).keys.codes, index(layer).keys.scales});
  }
  for (const PackedLayer& layer : packed_memory_)
    add(packed_backing_, {layer.memory, layer.bounds});
}

void PagePool::commit(std::span<const int32_t> pages, const PageNumbers& numbers,
                      Backing& backing) const {
  const int64_t needed = pages.empty() ? 0 : std::ranges::max(pages) + 1;
  if (needed <= backing.pages) return;
  // A step costs driver calls for every array, so it takes some pages in advance if they fit.
  const int64_t ample = std::min(needed + std::max(needed / 2, kLeastSpare), numbers.count());
  const auto commit_first = [&](int64_t count) {
    std::vector<Tensor> views = backing.arrays;
    for (Tensor& view : views) view = view.slice_rows(0, view.rows / numbers.count() * count);
    device_.commit_all(views);
    backing.pages = count;
  };
  try {
    commit_first(ample);
  } catch (const OutOfMemory&) {
    commit_first(needed);
  }
}

void PagePool::copy_page(int32_t to, int32_t from, const PageNumbers& numbers,
                         const Backing& backing, void* stream) const {
  if (to < 0 || from < 0) return;
  for (const Tensor& array : backing.arrays) {
    const int64_t rows = array.rows / numbers.count();
    device_.copy(array.slice_rows(to * rows, rows), array.slice_rows(from * rows, rows), stream);
  }
}

KvPages PagePool::exact(int layer) const {
  const int64_t rows = exact_.count() * shape_.kv_heads * kPageTokens;
  const int64_t together = shape_.layers / std::ssize(exact_memory_);
  const Tensor& all = exact_memory_[layer / together];
  const Tensor both =
      all.slice_rows(shape_.sides() * rows * (layer % together), shape_.sides() * rows);
  return {both.slice_rows(0, rows), both.slice_rows(both.rows - rows, rows), shape_.kv_heads,
          kPageTokens};
}

PackedPages PagePool::packed(int layer) const {
  return compresses() ? packed_memory_[layer].pages : PackedPages();
}

IndexPages PagePool::index(int layer) const {
  const int64_t rows = index_.count() * shape_.index_heads() * kBlockTokens;
  const auto own = [&](const Tensor& all) {
    return all ? all.slice_rows(rows * layer, rows) : all;
  };
  return {{own(index_codes_), own(index_scales_)}, shape_.index_heads()};
}

int64_t PagePool::shareable(int64_t tokens) const {
  return tokens - tokens % (indexes() ? kBlockTokens : kPageTokens);
}

int64_t PagePool::first_read_by(int64_t position) const {
  if (shape_.sliding_window == 0) return 0;
  return std::max<int64_t>(position + 1 - shape_.sliding_window, 0) / kPageTokens;
}

size_t PagePool::bytes_per_token() const {
  return plan_.bytes_of(plan_.resting_pages,
                        std::min(shape_.pages - sink_pages(), plan_.kept_pages),
                        ceil_div(shape_.pages, kBlockPages)) /
         (shape_.pages * kPageTokens);
}

size_t PagePool::bytes_in_use() const {
  return plan_.bytes_of(exact_.count() - exact_.unused(), packed_.count() - packed_.unused(),
                        index_.count() - index_.unused());
}

PageList::PageList(std::shared_ptr<PagePool> pool) : pool_(std::move(pool)) { ++pool_->lists_; }

PageList::PageList(const PageList& other, int64_t tokens) : PageList(other.pool_) {
  const int64_t pages = pool_->shareable(std::min(tokens, other.tokens_)) / kPageTokens;
  exact_.reserve(pages);
  packed_.reserve(pages);
  index_.reserve(other.index_.size());
  for (int64_t place = 0; place < pages; ++place) {
    exact_.push_back(pool_->exact_.share(other.exact_[place]));
    packed_.push_back(pool_->packed_.share(other.packed_[place]));
  }
  for (int64_t block = 0; pool_->indexes() && block < pages / kBlockPages; ++block) {
    index_.push_back(pool_->index_.share(other.index_[block]));
  }
  tokens_ = pages * kPageTokens;
  first_kept_ = std::min(other.first_kept_, pages);
}

PageList::~PageList() {
  truncate(0);
  --pool_->lists_;
}

std::unique_ptr<PageList> PageList::clone(void* stream) const {
  auto twin = std::make_unique<PageList>(*this, tokens_);
  const int64_t shared = twin->tokens_;
  twin->grow(tokens_ - shared);
  PagePool& pool = *pool_;
  for (size_t place = shared / kPageTokens; place < exact_.size(); ++place) {
    if (exact_[place] < 0) pool.exact_.release(twin->exact_[place]);
    pool.copy_page(twin->exact_[place], exact_[place], pool.exact_, pool.exact_backing_, stream);
    pool.copy_page(twin->packed_[place], packed_[place], pool.packed_, pool.packed_backing_,
                   stream);
  }
  if (pool.indexes() && shared < tokens_) {
    pool.copy_page(twin->index_.back(), index_.back(), pool.index_, pool.index_backing_, stream);
  }
  return twin;
}

void PageList::grow(int64_t count) {
  const int64_t tokens = tokens_ + count;
  const int64_t pages = ceil_div(tokens, kPageTokens);
  try {
    packed_.resize(pages, -1);
    exact_.resize(pages, -1);
    for (int64_t place = tokens_ / kPageTokens; place < pages; ++place) {
      if (exact_[place] < 0) exact_[place] = pool_->exact_.take();
      if (pool_->compresses() && place >= pool_->sink_pages() && place < tokens / kPageTokens) {
        packed_[place] = pool_->packed_.take();
      }
    }
    while (pool_->indexes() && std::ssize(index_) * kBlockTokens < tokens) {
      index_.push_back(-1);
      index_.back() = pool_->index_.take();
    }
    const auto added = [&](std::span<const int32_t> list, int64_t page_tokens) {
      return list.subspan(std::min<size_t>(tokens_ / page_tokens, list.size()));
    };
    pool_->commit(added(exact_, kPageTokens), pool_->exact_, pool_->exact_backing_);
    pool_->commit(added(packed_, kPageTokens), pool_->packed_, pool_->packed_backing_);
    pool_->commit(added(index_, kBlockTokens), pool_->index_, pool_->index_backing_);
  } catch (const OutOfMemory& error) {
    const size_t needed = pool_->bytes_in_use();
    truncate(tokens_);
    fail_like(error,
              "the KV cache cannot grow to {}, for {} tokens of this sequence, but {} tokens fit; "
              "use a shorter context or a smaller format ({})",
              readable_size(needed), tokens, tokens_, error.what());
  } catch (...) {
    truncate(tokens_);
    throw;
  }
  tokens_ = tokens;
}

void PageList::retire() noexcept {
  // Windows are counted from where a fork would go on. Earlier calls gave up the earlier pages.
  const int64_t shared = pool_->shareable(tokens_);
  for (; first_kept_ < pool_->first_read_by(shared) - kPagesForCuts; ++first_kept_) {
    pool_->exact_.release(exact_[first_kept_]);
    pool_->packed_.release(packed_[first_kept_]);
  }
  for (int64_t place = shared / kPageTokens - pool_->window_pages() - 1;
       place >= 0 && exact_[place] >= 0 && packed_[place] >= 0; --place) {
    pool_->exact_.release(exact_[place]);
  }
}

int64_t PageList::kept_by(int64_t tokens) const noexcept {
  tokens = std::min(tokens, tokens_);
  if (pool_->indexes() && tokens % kBlockTokens != 0 &&
      pool_->index_.is_shared(index_[tokens / kBlockTokens])) {
    return pool_->shareable(tokens);
  }
  const int64_t full = tokens / kPageTokens;
  const bool whole =
      tokens % kPageTokens == 0 || exact_[full] < 0 || pool_->exact_.is_shared(exact_[full]);
  if (whole) tokens = full * kPageTokens;
  return pool_->first_read_by(tokens) < first_kept_ ? 0 : tokens;
}

void PageList::truncate(int64_t tokens) noexcept {
  tokens_ = kept_by(tokens);
  if (tokens_ == 0) first_kept_ = 0;
  const int64_t full = tokens_ / kPageTokens;
  const int64_t pages = ceil_div(tokens_, kPageTokens);
  for (int64_t place = std::ssize(exact_) - 1; place >= full; --place) {
    if (place >= pages) pool_->exact_.release(exact_[place]);
    pool_->packed_.release(packed_[place]);
  }
  exact_.resize(pages);
  packed_.resize(pages);
  for (; std::ssize(index_) > ceil_div(tokens_, kBlockTokens); index_.pop_back()) {
    pool_->index_.release(index_.back());
  }
}

}  // namespace packdot
