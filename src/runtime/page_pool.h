#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "packdot/device.h"
#include "runtime/pool_plan.h"

namespace packdot {

/// Throws unless each is at least 1 and within its limit.
void check_capacity(int context, int sequences, int batch_tokens);

/// Throws unless the counts and the layers that the options name are possible.
void check_kv_values(const KvOptions& options, int layers);

/// Throws unless a model of this shape can use the options on the device. It needs little memory,
/// so it can come before the weights are loaded.
void check_kv_options(const KvOptions& options, const PoolShape& shape, const Device& device);

/// The numbers of one kind of page, each with a count of its holders. -1 stands for no page.
class PageNumbers {
 public:
  explicit PageNumbers(int64_t count = 0);

  int64_t count() const { return std::ssize(holders_); }
  int64_t unused() const { return std::ssize(free_); }
  bool is_shared(int32_t page) const { return holders_[page] > 1; }

  /// Throws OutOfMemory if all are in use.
  int32_t take();
  int32_t share(int32_t page);
  /// Also sets `page` to -1.
  void release(int32_t& page) noexcept;

 private:
  std::vector<int32_t> holders_;
  /// Taken from the back, so that pages that have memory are used again before the pool grows.
  std::vector<int32_t> free_;
};

/// The KV cache of some layers. A page's number stands for that page of every layer.
///
/// Tokens are written to exact pages. If the options compress, a full page also gets a packed copy,
/// and its exact one is given up once it has left the window. A sparse cache also has an index
/// page for every block of tokens. With a sliding window, a page that has left that is given up
/// altogether.
class PagePool {
 public:
  PagePool(const Device& device, const PoolShape& shape, const KvOptions& options = {});

  const PoolShape& shape() const { return shape_; }
  KvPages exact(int layer) const;
  /// Absent unless the pool compresses.
  PackedPages packed(int layer) const;
  /// Absent unless the pool indexes.
  IndexPages index(int layer) const;

  /// That index as IndexScores::keys, if it is of floats. Otherwise absent.
  Tensor float_index(int layer) const {
    return plan_.float_index ? index(layer).keys.codes : Tensor();
  }
  bool indexes() const { return plan_.indexes(); }
  bool compresses() const { return plan_.compresses(); }
  int window_pages() const { return plan_.window_pages; }
  int sink_pages() const { return plan_.sink_pages; }
  /// Pages in the blocks that are chosen: a shortlist chooses single pages.
  int block_pages() const { return indexes() ? kBlockPages : 1; }

  /// Of a sequence that is as long as it may be.
  size_t bytes_per_token() const;
  size_t bytes_in_use() const;
  /// How many PageLists use the pool.
  int lists() const { return lists_; }

 private:
  friend class PageList;

  struct PackedLayer {
    PackedPages pages;
    Buffer memory;
    Buffer bounds;
  };

  /// The arrays whose rows are divided among one kind of page.
  struct Backing {
    std::vector<Tensor> arrays;
    int64_t pages = 0;  ///< that have memory
  };

  void list_arrays();
  /// Gives memory to these pages, of which -1 stands for none, and to all that have lower numbers.
  void commit(std::span<const int32_t> pages, const PageNumbers& numbers, Backing& backing) const;
  /// Does nothing if either page is -1.
  void copy_page(int32_t to, int32_t from, const PageNumbers& numbers, const Backing& backing,
                 void* stream) const;
  /// The first page that the token at `position` reads.
  int64_t first_read_by(int64_t position) const;
  /// How many of a sequence's first `tokens` a fork can share: whole pages of every kind.
  int64_t shareable(int64_t tokens) const;

  Device device_;
  PoolShape shape_;
  PoolPlan plan_;
  std::vector<Buffer> exact_memory_;  ///< each with an equal share of the layers
  std::vector<PackedLayer> packed_memory_;
  Buffer index_codes_;
  Buffer index_scales_;
  PageNumbers exact_;
  PageNumbers packed_;
  PageNumbers index_;
  Backing exact_backing_;
  Backing packed_backing_;
  Backing index_backing_;
  int lists_ = 0;
};

/// The pages of one sequence, in order. They return to the pool when it is destroyed.
class PageList {
 public:
  explicit PageList(std::shared_ptr<PagePool> pool);
  /// Shares the whole pages, or with an index the whole blocks, among the first `tokens` of
  /// `other`.
  PageList(const PageList& other, int64_t tokens);
  PageList(const PageList&) = delete;
  PageList& operator=(const PageList&) = delete;
  ~PageList();

  /// Has all the tokens: it shares what it can, and copies the rest on `stream`.
  std::unique_ptr<PageList> clone(void* stream) const;

  const PagePool* pool() const { return pool_.get(); }
  int64_t tokens() const { return tokens_; }
  /// Equally long, with -1 where a page has no such copy.
  std::span<const int32_t> exact() const { return exact_; }
  std::span<const int32_t> packed() const { return packed_; }
  /// One for each block, or none.
  std::span<const int32_t> index() const { return index_; }

  /// Where KvAppend stores the token at `position`.
  int32_t slot_of(int64_t position) const {
    return exact_[position / kPageTokens] * kPageTokens +
           static_cast<int32_t>(position % kPageTokens);
  }
  /// Where IndexAppend stores it.
  int32_t index_slot_of(int64_t position) const {
    return index_[position / kBlockTokens] * kBlockTokens +
           static_cast<int32_t>(position % kBlockTokens);
  }

  /// Takes exact and index pages for `count` more tokens, and packed ones for the pages that they
  /// fill.
  void grow(int64_t count);
  /// Gives up the pages that neither the next token nor a fork will read.
  void retire() noexcept;
  /// How many tokens a cut to `tokens` keeps. A page that is shared or only packed cannot be
  /// written again, so a cut inside one drops all of it. A cut whose sliding window reaches pages
  /// that were given up keeps nothing.
  int64_t kept_by(int64_t tokens) const noexcept;
  void truncate(int64_t tokens) noexcept;

 private:
  std::shared_ptr<PagePool> pool_;
  std::vector<int32_t> exact_;
  std::vector<int32_t> packed_;
  std::vector<int32_t> index_;
  int64_t tokens_ = 0;
  int64_t first_kept_ = 0;  ///< the pages before it have left the sliding window
};

}  // namespace packdot
