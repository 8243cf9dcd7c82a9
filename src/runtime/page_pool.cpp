#include "runtime/page_pool.h"

#include <limits>
#include <numeric>

#include "core/check.h"
#include "core/math.h"

namespace packdot {

PagePool::PagePool(const Device& device, const PoolShape& shape) : shape_(shape) {
  const int64_t page_rows = int64_t{shape.kv_heads} * kPageTokens;
  const int64_t most_pages = std::numeric_limits<int32_t>::max() / page_rows;
  const int64_t tokens = shape.pages * kPageTokens;
  check(shape.pages <= most_pages, "a KV cache of {} tokens is above the limit of {}", tokens,
        most_pages * kPageTokens);
  try {
    memory_ =
        device.allocate(DType::F16, 2 * shape.pages * page_rows * shape.layers, shape.head_size);
  } catch (const Error& error) {
    fail("a KV cache of {} tokens, at {} bytes each, does not fit; use a shorter context ({})",
         tokens, bytes_per_token(), error.what());
  }
  free_.resize(shape.pages);
  std::iota(free_.rbegin(), free_.rend(), 0);
}

KvPages PagePool::layer(int index) const {
  const int64_t rows = shape_.pages * shape_.kv_heads * kPageTokens;
  const Tensor both = memory_.tensor().slice_rows(2 * rows * index, 2 * rows);
  return {both.slice_rows(0, rows), both.slice_rows(rows, rows), shape_.kv_heads, kPageTokens};
}

size_t PagePool::bytes_per_token() const {
  return 2 * size_of(DType::F16) * shape_.layers * shape_.kv_heads * shape_.head_size;
}

PageList::PageList(std::shared_ptr<PagePool> pool) : pool_(std::move(pool)) { ++pool_->lists_; }

PageList::~PageList() {
  shrink(0);
  --pool_->lists_;
}

void PageList::resize(int64_t tokens) {
  const int64_t pages = ceil_div(tokens, kPageTokens);
  const int64_t more = pages - std::ssize(pages_);
  check(more <= pool_->free_pages(), "the KV cache is full: {} more pages are needed, and {} free",
        more, pool_->free_pages());
  shrink(pages);
  for (; std::ssize(pages_) < pages; pool_->free_.pop_back()) pages_.push_back(pool_->free_.back());
}

void PageList::shrink(int64_t pages) noexcept {
  // The free list once held every page, so this never allocates.
  for (; std::ssize(pages_) > pages; pages_.pop_back()) pool_->free_.push_back(pages_.back());
}

}  // namespace packdot
