// Walks the page table and divides the work; softmax.h has the arithmetic.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels.h"
#include "backends/cpu/softmax.h"
#include "core/math.h"
#include "ops/op.h"

PACKDOT_SIMD_BEGIN

namespace {

/// Keys are split among threads until there are about this many tasks for each...
constexpr int64_t kTasksPerThread = 4;
/// ...but a split has at least this many keys, to be worth merging.
constexpr int64_t kFewestKeys = 128;

int64_t cache_row(const KvPages& cache, int64_t page, int64_t head, int64_t token) {
  return (page * cache.kv_heads + head) * cache.page_tokens + token;
}

/// The result of one query over one split of its keys.
struct Partial {
  float output[kMaxHeadSize];
  float lse;
};

struct Buffers {
  Buffers(const Attention& op, Workspace& workspace)
      : most_tasks(workspace.threads() == 1 ? 0 : kTasksPerThread * workspace.threads()),
        softmax(workspace.own<SoftmaxMemory>(1)),
        partials(workspace.shared<Partial>(most_tasks * op.q.cols / op.cache.head_size() /
                                           op.cache.kv_heads)) {}

  int64_t most_tasks;  ///< when keys are split
  SoftmaxMemory* softmax;
  Partial* partials;  ///< [M, heads, splits]
};

/// For one KV head, a sequence's queries are numbered token by token, and cut into tiles. A task is
/// a KV head, a token and a split of the keys; it computes the tiles that start in that token.
class AttentionTasks {
 public:
  AttentionTasks(const Attention& op, const Buffers& buffers)
      : op_(op),
        cache_(op.cache),
        buffers_(buffers),
        size_(static_cast<int>(cache_.head_size())),
        heads_(op.q.cols / size_),
        sharing_(heads_ / cache_.kv_heads),
        splits_(buffers.most_tasks / (op.q.rows * cache_.kv_heads)) {
    int64_t longest = 0;
    for (int64_t s = 0; splits_ > 1 && s < op.page_table.rows; ++s)
      longest = std::max(longest, length(s));
    splits_ = std::max<int64_t>(std::min(splits_, longest / kFewestKeys), 1);
  }

  int64_t count() const { return cache_.kv_heads * op_.q.rows * splits_; }
  bool split() const { return splits_ > 1; }

  void compute(int64_t task) const {
    const int64_t token = task / splits_ % op_.q.rows;
    Tile tile = {.kv_head = task / splits_ / op_.q.rows, .split = task % splits_};
    const Sequence sequence = sequence_of(token);
    const int64_t end = (sequence.end - sequence.start) * sharing_;
    const int64_t own = (token - sequence.start) * sharing_;
    for (tile.first = round_up(own, kTileRows); tile.first < own + sharing_;
         tile.first += kTileRows) {
      Queries queries;
      queries.count = static_cast<int>(std::min<int64_t>(kTileRows, end - tile.first));
      queries.head_size = size_;
      queries.scale = score_scale(op_);
      for (int q = 0; q < queries.count; ++q) {
        const Place place = place_of(sequence, tile, q);
        queries.rows[q] = row_of(op_.q, place.token).slice(place.head * size_, size_);
        queries.visible[q] = sequence.length - (op_.causal ? sequence.end - 1 - place.token : 0);
      }
      if (HeadsInLanes::suits(queries.count, size_)) {
        attend<HeadsInLanes>(sequence, tile, queries);
      } else {
        attend<QueriesInLanes>(sequence, tile, queries);
      }
    }
  }

  /// Merges the splits of one query, always in the same order.
  void merge(int64_t query) const {
    const std::span<const Partial> partials(buffers_.partials + query * splits_, splits_);
    float weighted[kMaxHeadSize] = {};
    SoftmaxState state = {-FLT_MAX, 0, weighted, 1};
    for (const Partial& partial : partials) state.largest = std::max(state.largest, partial.lse);
    for (const Partial& partial : partials) {
      const float share = std::exp(partial.lse - state.largest);
      state.total += share;
      for (int d = 0; d < size_; ++d) weighted[d] += share * partial.output[d];
    }
    write({query / heads_, query % heads_}, finish(state));
  }

 private:
  struct Sequence {
    int64_t start;  ///< its rows of q
    int64_t end;
    int64_t length;
    const int32_t* pages;
  };
  struct Tile {
    int64_t kv_head;
    int64_t split;
    int64_t first;  ///< counted among the sequence's queries for this KV head
  };
  struct Place {
    int64_t token;
    int64_t head;
  };

  int64_t length(int64_t sequence) const {
    return std::clamp<int64_t>(op_.lengths.row<int32_t>(0)[sequence], 0,
                               op_.page_table.cols * cache_.page_tokens);
  }

  /// A padding row makes a sequence of its own, without keys. Whatever query_starts holds, the
  /// result contains `token` and lies within q.
  Sequence sequence_of(int64_t token) const {
    const int32_t* starts = op_.query_starts.row<int32_t>(0);
    const int64_t sequences = op_.page_table.rows;
    const int64_t s = std::upper_bound(starts, starts + sequences + 1, token) - starts - 1;
    if (s < 0 || s == sequences) return {token, token + 1, 0, nullptr};
    return {std::clamp<int64_t>(starts[s], 0, token),
            std::clamp<int64_t>(starts[s + 1], token + 1, op_.q.rows), length(s),
            op_.page_table.row<int32_t>(s)};
  }

  Place place_of(const Sequence& sequence, const Tile& tile, int q) const {
    const int64_t query = tile.first + q;
    return {sequence.start + query / sharing_, tile.kv_head * sharing_ + query % sharing_};
  }

  template <class Softmax>
  void attend(const Sequence& sequence, const Tile& tile, const Queries& queries) const {
    Softmax softmax(queries, *buffers_.softmax);
    const int64_t keys = std::max<int64_t>(queries.visible[queries.count - 1], 0);
    const int64_t step = std::min(kBlockKeys, cache_.page_tokens);
    const int64_t split_keys = round_up(ceil_div(keys, splits_), step);
    const int64_t end = std::min(keys, (tile.split + 1) * split_keys);
    const int64_t pages = cache_.pages();
    for (int64_t first = tile.split * split_keys; first < end; first += step) {
      const int64_t page = sequence.pages[first / cache_.page_tokens];
      if (page < 0 || page >= pages) continue;
      const int64_t row = cache_row(cache_, page, tile.kv_head, first % cache_.page_tokens);
      softmax.add({cache_.keys.row(row), cache_.values.row(row), first,
                   static_cast<int>(std::min(step, end - first))});
    }
    for (int q = 0; q < queries.count; ++q) {
      const Place place = place_of(sequence, tile, q);
      if (split()) {
        buffers_.partials[(place.token * heads_ + place.head) * splits_ + tile.split] =
            finish(softmax.result(q));
      } else {
        write(place, finish(softmax.result(q)));
      }
    }
  }

  Partial finish(const SoftmaxState& state) const {
    Partial partial;
    const bool seen = state.total != 0;
    const float inverse = 1 / state.total;
    for (int d = 0; d < size_; ++d)
      partial.output[d] = seen ? state.weighted[d * state.stride] * inverse : 0;
    partial.lse = seen ? state.largest + std::log(state.total) : -HUGE_VALF;
    return partial;
  }

  void write(const Place& place, Partial partial) const {
    copy(row_of(partial.output, size_),
         row_of(op_.y, place.token).slice(place.head * size_, size_));
    if (op_.lse) op_.lse.row<float>(place.token)[place.head] = partial.lse;
  }

  const Attention& op_;
  const KvPages& cache_;
  const Buffers& buffers_;
  int size_;
  int64_t heads_;
  int64_t sharing_;  ///< query heads for each KV head
  int64_t splits_;
};

}  // namespace

void run(const KvAppend& op, Worker& worker) {
  const KvPages& cache = op.cache;
  const int64_t size = cache.head_size();
  for (const int64_t m : worker.share(op.k.rows)) {
    const int64_t slot = op.slots.row<int32_t>(0)[m];
    if (slot < 0 || slot >= cache.pages() * cache.page_tokens) continue;
    for (int64_t head = 0; head < cache.kv_heads; ++head) {
      const int64_t row =
          cache_row(cache, slot / cache.page_tokens, head, slot % cache.page_tokens);
      copy(row_of(op.k, m).slice(head * size, size), row_of(cache.keys, row));
      copy(row_of(op.v, m).slice(head * size, size), row_of(cache.values, row));
    }
  }
}

void reserve(const Attention& op, Workspace& workspace) { Buffers(op, workspace); }

std::string details(const Attention& op) {
  const int64_t size = op.cache.head_size();
  return fmt::format("tiles of {} queries{}", kTileRows,
                     HeadsInLanes::suits(1, size)
                         ? ", or fewer with heads across the lanes"
                         : ", padded: the head is no whole number of vectors");
}

void run(const Attention& op, Worker& worker, Workspace& workspace) {
  const Buffers buffers(op, workspace);
  const AttentionTasks tasks(op, buffers);
  for (const int64_t task : worker.share(tasks.count())) tasks.compute(task);
  if (!tasks.split()) return;
  for (const int64_t query : worker.share(op.q.rows * op.q.cols / op.cache.head_size()))
    tasks.merge(query);
}

PACKDOT_SIMD_END
