#include "runtime/kv/page_cache.h"

#include <algorithm>

#include "core/check.h"
#include "runtime/kv/trace.h"

namespace packdot::kv {
namespace {

int64_t bytes_of(const Tensor& tensor) { return tensor.rows * tensor.cols * size_of(tensor.type); }

const std::byte* address_of(const SharedBasis& basis) { return basis.array().bytes.data(); }

}  // namespace

PageCache::PageCache(Device device, const PageCacheOptions& options)
    : device_(std::move(device)), options_(options) {
  check(options.budget_bytes.value_or(0) >= 0, "the page cache cannot have a budget of {} bytes",
        options.budget_bytes.value_or(0));
  check(options.eviction <= Eviction::Lru, "the page cache has the unknown eviction policy {}",
        static_cast<int>(options.eviction));
}

std::optional<PreparedPage> PageCache::find(const KvPage& page, KvTrace& trace) {
  const auto found = places_.find(page.id());
  if (found == places_.end()) return std::nullopt;
  if (options_.eviction == Eviction::Lru) entries_.splice(entries_.end(), entries_, found->second);
  ++trace.cache_hits;
  trace.max_resident_bytes = std::max(trace.max_resident_bytes, resident_);
  return found->second->prepared;
}

PreparedPage PageCache::fetch(const KvPage& page, KvTrace& trace) {
  if (std::optional<PreparedPage> hit = find(page, trace)) return *hit;
  PreparedPage prepared = upload(page, trace);
  // The basis gets its new user first, so that making room cannot evict it.
  if (page.shared_basis()) {
    Basis& basis = bases_[address_of(page.shared_basis())];
    basis.buffer = prepared.basis;
    if (basis.users++ == 0) resident_ += bytes_of(basis.buffer);
  }
  drop_orphans();
  make_room(bytes_of(prepared.bytes), trace);
  entries_.push_back({page.id(), page.data(), page.shared_basis(), prepared});
  places_[page.id()] = std::prev(entries_.end());
  resident_ += bytes_of(prepared.bytes);
  ++trace.cache_misses;
  trace.max_resident_bytes = std::max(trace.max_resident_bytes, resident_);
  return prepared;
}

void PageCache::release(const KvPage& page) {
  if (const auto found = places_.find(page.id()); found != places_.end()) erase(found->second);
}

PreparedPage PageCache::upload(const KvPage& page, KvTrace& trace) const {
  const StageScope scope(trace, &KvTrace::prepare, 1);
  const auto send = [&](DType type, int64_t cols, std::span<const std::byte> bytes) {
    Buffer buffer = device_.allocate(type, std::ssize(bytes) / size_of(type) / cols, cols);
    device_.upload(buffer, bytes);
    trace.host_to_device_bytes += std::ssize(bytes);
    return buffer;
  };
  PreparedPage prepared = {send(DType::U8, std::ssize(page.bytes()), page.bytes())};
  if (page.shared_basis()) {
    const PageArray basis = page.shared_basis().array();
    const auto found = bases_.find(basis.bytes.data());
    prepared.basis = found != bases_.end() ? found->second.buffer
                                           : send(DType::F16, basis.shape.back(), basis.bytes);
  }
  if (trace.timed) device_.synchronize();
  return prepared;
}

void PageCache::make_room(int64_t bytes, KvTrace& trace) {
  if (!options_.budget_bytes) return;
  const int64_t before = resident_;
  while (resident_ + bytes > *options_.budget_bytes && !entries_.empty()) {
    erase(entries_.begin());
    ++trace.cache_evictions;
  }
  trace.cache_evicted_bytes += before - resident_;
}

/// Nothing can ask again for a page that no longer exists. Sweeps are as far apart as the cache is
/// long, so they cost a constant for each upload.
void PageCache::drop_orphans() {
  if (next_sweep_-- > 0) return;
  for (auto next = entries_.begin(); next != entries_.end();) {
    if (const auto place = next++; place->source.expired()) erase(place);
  }
  next_sweep_ = entries_.size();
}

void PageCache::erase(Place place) {
  if (place->basis) {
    const auto basis = bases_.find(address_of(place->basis));
    if (--basis->second.users == 0) {
      resident_ -= bytes_of(basis->second.buffer);
      bases_.erase(basis);
    }
  }
  resident_ -= bytes_of(place->prepared.bytes);
  places_.erase(place->id);
  entries_.erase(place);
}

}  // namespace packdot::kv
