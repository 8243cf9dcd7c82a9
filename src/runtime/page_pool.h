#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "packdot/device.h"

namespace packdot {

inline constexpr int kPageTokens = 64;

struct PoolShape {
  int layers = 0;
  int kv_heads = 0;
  int head_size = 0;
  int64_t pages = 0;
};

/// The KV cache of a model. A page's number stands for that page of every layer.
class PagePool {
 public:
  PagePool(const Device& device, const PoolShape& shape);

  KvPages layer(int index) const;
  size_t bytes_per_token() const;
  int64_t free_pages() const { return std::ssize(free_); }
  /// How many PageLists use the pool.
  int lists() const { return lists_; }

 private:
  friend class PageList;

  PoolShape shape_;
  Buffer memory_;
  /// Taken from the back, so that pages that were touched before are used again first.
  std::vector<int32_t> free_;
  int lists_ = 0;
};

/// The pages of one sequence, in order. They return to the pool when it is destroyed.
class PageList {
 public:
  explicit PageList(std::shared_ptr<PagePool> pool);
  PageList(const PageList&) = delete;
  PageList& operator=(const PageList&) = delete;
  ~PageList();

  const PagePool* pool() const { return pool_.get(); }
  std::span<const int32_t> pages() const { return pages_; }
  /// Takes or returns pages, to hold just `tokens`. If the pool has too few, nothing changes.
  void resize(int64_t tokens);

 private:
  void shrink(int64_t pages) noexcept;

  std::shared_ptr<PagePool> pool_;
  std::vector<int32_t> pages_;
};

}  // namespace packdot
