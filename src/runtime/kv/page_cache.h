#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <unordered_map>

#include "packdot/kv_attention.h"

namespace packdot::kv {

/// A page on a device. A copy keeps it there, even after its eviction.
struct PreparedPage {
  Buffer bytes;
  Buffer basis;  ///< absent unless it is shared
};

/// The pages that one device holds, within a budget.
class PageCache {
 public:
  PageCache(Device device, const PageCacheOptions& options);

  const Device& device() const { return device_; }
  bool contains(const KvPage& page) const { return places_.contains(page.id()); }
  int64_t resident_bytes() const { return resident_; }

  /// Counts a hit, but no miss.
  std::optional<PreparedPage> find(const KvPage& page, KvTrace& trace);
  /// Uploads the page unless it is here.
  PreparedPage fetch(const KvPage& page, KvTrace& trace);
  void release(const KvPage& page);

 private:
  struct Entry {
    uint64_t id;
    std::weak_ptr<const KvPageData> source;
    SharedBasis basis;
    PreparedPage prepared;
  };
  using Place = std::list<Entry>::iterator;

  /// Its bytes count once, for as long as any entry uses it.
  struct Basis {
    Buffer buffer;
    int64_t users = 0;
  };

  PreparedPage upload(const KvPage& page, KvTrace& trace) const;
  void make_room(int64_t bytes, KvTrace& trace);
  void drop_orphans();
  void erase(Place place);

  Device device_;
  PageCacheOptions options_;
  std::list<Entry> entries_;  ///< the next to be evicted is first
  std::unordered_map<uint64_t, Place> places_;
  std::unordered_map<const std::byte*, Basis>
      bases_;  ///< by host address, which entries keep alive
  int64_t resident_ = 0;
  size_t next_sweep_ = 0;
};

}  // namespace packdot::kv
