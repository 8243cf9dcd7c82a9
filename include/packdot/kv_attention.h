// Attention over lists of compressed pages that live on the host and visit a device on demand.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "packdot/device.h"
#include "packdot/export.h"
#include "packdot/kv_page.h"

namespace packdot {

/// What calls did. A call that is given one adds to it, and gives the same results either way.
struct PACKDOT_API KvTrace {
  /// A batch is one upload, one kernel launch over a run of like pages, or one softmax.
  struct Stage {
    int64_t batches = 0;
    int64_t pages = 0;
    int64_t largest_batch = 0;  ///< in pages; a peak
    double milliseconds = 0;    ///< only when `timed`

    bool operator==(const Stage&) const = default;
  };

  bool timed = false;  ///< set by the caller

  /// Once for each page that is scored or mixed, however many queries share it.
  int64_t payload_bytes_read = 0;
  int64_t metadata_bytes_read = 0;
  int64_t host_to_device_bytes = 0;  ///< pages, bases, queries and weights
  int64_t max_temporary_bytes = 0;   ///< a kernel's inputs, outputs and workspace, without pages

  int64_t cache_hits = 0;
  int64_t cache_misses = 0;
  int64_t cache_evictions = 0;
  int64_t cache_evicted_bytes = 0;
  int64_t max_resident_bytes = 0;

  Stage prepare;
  Stage score;
  Stage softmax;
  Stage mix;

  /// Calls by variant: "single_query", "multi_query", "grouped", "streaming" and "shortlist".
  std::map<std::string, int64_t> steps;
  /// Launches by the name that Device::describe gives.
  std::map<std::string, int64_t> kernels;

  /// Adds the counts, and keeps the larger of each peak.
  KvTrace& operator+=(const KvTrace& other);
  bool operator==(const KvTrace&) const = default;
};

enum class Eviction : uint8_t {
  Fifo,  ///< the page that was uploaded first
  Lru,   ///< the page that has gone unused for longest
};

struct PageCacheOptions {
  /// For the pages and shared bases kept on the device. A larger page is kept alone.
  std::optional<int64_t> budget_bytes;
  Eviction eviction = Eviction::Fifo;
};

/// A row-major matrix in host memory, not owned: a row for each query.
struct QueryRows {
  std::span<const float> values;
  int64_t rows = 1;
};

/// The cache of one KV head. keys[i] and values[i] hold the same tokens, in any two formats.
struct HeadPages {
  std::vector<KvPage> keys;
  std::vector<KvPage> values;
  /// By index in `keys`: [this head's queries, that page's tokens], used instead of scoring it.
  std::map<size_t, std::vector<float>> ready_logits;
};

struct AttentionResult {
  std::vector<float> logits;   ///< [queries, tokens]
  std::vector<float> weights;  ///< [queries, tokens]
  std::vector<float> output;   ///< [queries, head_size]
};

enum class Relevance : uint8_t {
  Envelope,  ///< the largest logit that each channel's least and greatest key allow
  Sketch,    ///< the largest logit of the mean keys of `sketch_size` runs of tokens
};

/// Which pages one query attends to. A count of 0 turns its rule off, and if no rule selects a
/// page, all are selected.
struct ShortlistRules {
  int64_t sink = 0;    ///< the pages that hold a position below this
  int64_t recent = 0;  ///< the pages that hold one of this many last positions
  int top_k = 0;       ///< this many of the other pages, by relevance; the first wins a tie
  int refine_k = 0;    ///< then only this many of those, by their largest exact logit
  Relevance relevance = Relevance::Envelope;
  int sketch_size = 1;
  /// Each token of an unselected page counts too, with the page's relevance and its mean value.
  bool approximate_rest = false;
};

/// Scores and mixes pages in their stored form on one device, where it keeps copies of them.
/// There is no mask, and queries are not scaled. Use it from one thread at a time.
///
/// A call that is refused changes neither the cache nor the trace.
class PACKDOT_API PageAttention {
 public:
  /// Refuses a device that cannot run ScorePages and MixPages.
  explicit PageAttention(const Device& device, const PageCacheOptions& options = {});
  PageAttention(PageAttention&&) noexcept;
  PageAttention& operator=(PageAttention&&) noexcept;
  ~PageAttention();

  /// [queries, tokens]: each query times each key.
  std::vector<float> score(QueryRows queries, std::span<const KvPage> keys,
                           KvTrace* trace = nullptr);
  /// [rows, head_size]: `weights`, [rows, tokens], times the values, plus `accumulator` if given.
  std::vector<float> mix(QueryRows weights, std::span<const KvPage> values,
                         std::span<const float> accumulator = {}, KvTrace* trace = nullptr);

  /// One softmax over all the tokens. Query h reads heads[h / (queries.rows / heads.size())], and
  /// page i has as many tokens in every head.
  AttentionResult attend(QueryRows queries, std::span<const HeadPages> heads,
                         KvTrace* trace = nullptr);
  AttentionResult attend(QueryRows queries, const HeadPages& head, KvTrace* trace = nullptr) {
    return attend(queries, {&head, 1}, trace);
  }
  /// Only the output, with the logits of at most 256 pages in memory at a time.
  std::vector<float> attend_streaming(QueryRows queries, std::span<const HeadPages> heads,
                                      KvTrace* trace = nullptr);
  std::vector<float> attend_streaming(QueryRows queries, const HeadPages& head,
                                      KvTrace* trace = nullptr) {
    return attend_streaming(queries, {&head, 1}, trace);
  }

  /// One number for each page. A sketch larger than 4 has to score the pages.
  std::vector<float> relevance(std::span<const float> query, std::span<const KvPage> keys,
                               const ShortlistRules& shortlist, KvTrace* trace = nullptr);
  /// Indices in `keys`, ascending. The query may be empty when top_k is 0.
  std::vector<size_t> select(std::span<const float> query, std::span<const KvPage> keys,
                             const ShortlistRules& shortlist, KvTrace* trace = nullptr);
  /// The output over the selected pages.
  std::vector<float> attend_shortlist(std::span<const float> query, const HeadPages& head,
                                      const ShortlistRules& shortlist, KvTrace* trace = nullptr);

  /// Uploads pages ahead of their use, which would otherwise do it.
  void prepare(std::span<const KvPage> pages, KvTrace* trace = nullptr);
  /// Frees the device's copies now. Those of pages that no longer exist go as others arrive.
  void release(std::span<const KvPage> pages);
  bool is_resident(const KvPage& page) const;
  int64_t resident_bytes() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace packdot
