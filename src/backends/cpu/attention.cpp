// Walks the page table and divides the work; the two softmax headers have the arithmetic.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <utility>

#include "backends/cpu/cache_reader.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/packed_softmax.h"
#include "backends/cpu/sequence.h"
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
                                           op.cache.kv_heads)),
        exact(op.cache, workspace) {
    if (op.packed.keys) packed.emplace(op, workspace);
  }

  int64_t most_tasks;  ///< when keys are split
  SoftmaxMemory* softmax;
  Partial* partials;  ///< [M, heads, splits]
  CacheReader exact;
  std::optional<PackedSoftmax> packed;
};

/// For one KV head, a sequence's queries are numbered token by token, and cut into tiles. A task is
/// a KV head, a token and a split of the keys; it computes the tiles that start in that token.
class AttentionTasks {
 public:
  AttentionTasks(const Attention& op, Buffers& buffers)
      : op_(op),
        cache_(op.cache),
        buffers_(buffers),
        exact_pool_(cache_.pages()),
        packed_pool_(op.packed.keys.rows / cache_.kv_heads),
        size_(static_cast<int>(cache_.head_size())),
        heads_(op.q.cols / size_),
        sharing_(heads_ / cache_.kv_heads),
        list_size_(op.selected.cols / lists_of(op)),
        splits_(buffers.most_tasks / (op.q.rows * cache_.kv_heads)) {
    int64_t longest = 0;
    for (int64_t s = 0; splits_ > 1 && s + 1 < op.query_starts.cols; ++s)
      longest = std::max(longest, keys_of(op, s).length);
    splits_ = std::max<int64_t>(
        std::min(splits_, std::min<int64_t>(longest, window_of(op)) / kFewestKeys), 1);
  }

  int64_t count() const { return cache_.kv_heads * op_.q.rows * splits_; }
  bool split() const { return splits_ > 1; }

  void compute(int64_t task) const {
    const int64_t token = task / splits_ % op_.q.rows;
    Tile tile = {.kv_head = task / splits_ / op_.q.rows, .split = task % splits_};
    const Sequence sequence = sequence_of(op_, token, op_.q.rows);
    const int64_t end = (sequence.end - sequence.start) * sharing_;
    const int64_t own = (token - sequence.start) * sharing_;
    for (int64_t first = round_up(own, kTileRows); first < own + sharing_; first += kTileRows) {
      const int64_t last = std::min(first + kTileRows, end);
      for (tile.first = first; tile.first < last;) {
        const Queries queries = queries_of(sequence, tile, last);
        if (HeadsInLanes::suits(queries.count, size_)) {
          attend<HeadsInLanes>(sequence, tile, queries);
        } else {
          attend<QueriesInLanes<SoftmaxMemory>>(sequence, tile, queries);
        }
        tile.first += queries.count;
      }
    }
  }

  void merge(int64_t query) const {
    Partial all = merged(std::span(buffers_.partials + query * splits_, splits_));
    write({query / heads_, query % heads_}, all);
  }

 private:
  /// Where a query reads one page of its sequence: in at most one of the pools.
  struct Source {
    int64_t place = 0;
    int64_t exact = -1;
    int64_t packed = -1;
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

  Place place_of(const Sequence& sequence, const Tile& tile, int q) const {
    const int64_t query = tile.first + q;
    return {sequence.start + query / sharing_, tile.kv_head * sharing_ + query % sharing_};
  }

  /// The queries from tile.first on, and before `last`, that read the same copies of their pages.
  Queries queries_of(const Sequence& sequence, const Tile& tile, int64_t last) const {
    const int64_t token = place_of(sequence, tile, 0).token;
    if (op_.selected && op_.list_per_head) {
      last = tile.first + 1;
    } else if (op_.selected || op_.packed_table) {
      const int64_t tokens =
          op_.selected ? 1 : 1 + (-sequence.visible(token) & (cache_.page_tokens - 1));
      last = std::min(last, (token - sequence.start + tokens) * sharing_);
    }
    Queries queries;
    queries.count = static_cast<int>(last - tile.first);
    queries.head_size = size_;
    queries.scale = score_scale(op_) * cache_.key_tensor_scale;
    for (int q = 0; q < queries.count; ++q) {
      const Place place = place_of(sequence, tile, q);
      queries.rows[q] = row_of(op_.q, place.token).slice(place.head * size_, size_);
      queries.visible[q] = sequence.visible(place.token);
      queries.hidden[q] = std::max<int64_t>(queries.visible[q] - window_of(op_), 0);
      if (op_.mask) queries.masks[q] = op_.mask.row<uint32_t>(place.token);
    }
    return queries;
  }

  /// The blocks that a query is limited to, or null.
  const int32_t* list_of(const Place& place) const {
    if (!op_.selected) return nullptr;
    return op_.selected.row<int32_t>(place.token) +
           (op_.list_per_head ? place.head : place.head / sharing_) * list_size_;
  }

  /// `places` is the number of pages that the query can see.
  Source source_of(const Sequence& sequence, int64_t place, int64_t places) const {
    if (place < 0 || place >= places) return {};
    const int64_t exact = sequence.keys.page(exact_table(op_), place);
    const bool has_exact = exact >= 0 && exact < exact_pool_;
    const int64_t packed = op_.packed_table ? sequence.keys.page(op_.packed_table, place) : -1;
    const bool recent = places - 1 - place <= op_.exact_pages;
    if (packed >= 0 && packed < packed_pool_ && !(has_exact && recent)) return {place, -1, packed};
    return {place, has_exact ? exact : -1, -1};
  }

  PageBytes bytes_of(const Tensor& pool, int64_t kv_head, int64_t page, int64_t next) const {
    return {pool.row(page * cache_.kv_heads + kv_head),
            pool.row((next < 0 ? page : next) * cache_.kv_heads + kv_head)};
  }

  template <class Softmax>
  void attend(const Sequence& sequence, const Tile& tile, const Queries& queries) const {
    Softmax softmax(queries, *buffers_.softmax);
    std::optional<PackedSoftmax>& packed = buffers_.packed;
    if (packed) packed->start(queries);

    const int64_t keys = queries.visible[queries.count - 1];
    const int64_t places = ceil_div(keys, cache_.page_tokens);
    const int32_t* const list = list_of(place_of(sequence, tile, 0));
    const int64_t pages = op_.block_pages;
    const int64_t skipped = std::min(queries.hidden[0] / cache_.page_tokens, places);
    const int64_t entries = list ? list_size_ * pages : places - skipped;
    const int64_t end = (tile.split + 1) * entries / splits_;
    const auto source_at = [&](int64_t entry) {
      if (entry >= end) return Source();
      const int64_t place = list ? list[entry / pages] * pages + entry % pages : skipped + entry;
      return place < skipped ? Source() : source_of(sequence, place, places);
    };
    int64_t entry = tile.split * entries / splits_;
    for (Source next = source_at(entry); entry < end;) {
      const Source source = std::exchange(next, source_at(++entry));
      const int64_t first = source.place * cache_.page_tokens;
      const auto count = static_cast<int>(std::min<int64_t>(cache_.page_tokens, keys - first));
      if (packed && source.packed >= 0 && queries.may_see(first, count)) {
        packed->add({bytes_of(op_.packed.keys, tile.kv_head, source.packed, next.packed),
                     bytes_of(op_.packed.values, tile.kv_head, source.packed, next.packed), first,
                     count});
      }
      for (int token = 0; source.exact >= 0 && token < count; token += kBlockKeys) {
        const int64_t row = cache_row(cache_, source.exact, tile.kv_head, token);
        const int rows = std::min(kBlockKeys, count - token);
        if (!queries.may_see(first + token, rows)) continue;
        const KeyBlock block = buffers_.exact.block(row, first + token, rows);
        if (buffers_.exact.type() == DType::F16) {
          softmax.template add<DType::F16>(block);
        } else {
          softmax.template add<DType::BF16>(block);
        }
      }
    }

    for (int q = 0; q < queries.count; ++q) {
      Partial partial = finish(softmax.result(q), cache_.value_tensor_scale);
      if (packed) partial = merged(std::array{partial, finish(packed->result(q))});
      const Place place = place_of(sequence, tile, q);
      if (split()) {
        buffers_.partials[(place.token * heads_ + place.head) * splits_ + tile.split] = partial;
      } else {
        write(place, partial);
      }
    }
  }

  /// Always in the same order, whichever threads computed them.
  Partial merged(std::span<const Partial> partials) const {
    float weighted[kMaxHeadSize];
    std::fill_n(weighted, size_, 0.0F);
    SoftmaxState state = {-FLT_MAX, 0, weighted, 1};
    for (const Partial& partial : partials) state.largest = std::max(state.largest, partial.lse);
    for (const Partial& partial : partials) {
      const float share = std::exp(partial.lse - state.largest);
      state.total += share;
      for (int d = 0; d < size_; ++d) weighted[d] += share * partial.output[d];
    }
    return finish(state);
  }

  Partial finish(const SoftmaxState& state, float scale = 1) const {
    Partial partial;
    const bool seen = state.total != 0;
    const float factor = scale / state.total;
    for (int d = 0; d < size_; ++d)
      partial.output[d] = seen ? state.weighted[d * state.stride] * factor : 0;
    partial.lse = seen ? state.largest + std::log(state.total) : -HUGE_VALF;
    return partial;
  }

  void write(const Place& place, Partial& partial) const {
    if (op_.sinks && partial.lse != -HUGE_VALF) {
      const float share = 1 / (1 + std::exp(op_.sinks.row<float>(0)[place.head] - partial.lse));
      for (int d = 0; d < size_; ++d) partial.output[d] *= share;
    }
    copy(row_of(partial.output, size_),
         row_of(op_.y, place.token).slice(place.head * size_, size_));
    if (op_.lse) op_.lse.row<float>(place.token)[place.head] = partial.lse;
  }

  const Attention& op_;
  const KvPages& cache_;
  Buffers& buffers_;
  int64_t exact_pool_;  ///< pages in each pool
  int64_t packed_pool_;
  int size_;
  int64_t heads_;
  int64_t sharing_;  ///< query heads for each KV head
  int64_t list_size_;
  int64_t splits_;
};

}  // namespace

void run(const KvAppend& op, Worker& worker) {
  const KvPages& cache = op.cache;
  const int64_t size = cache.head_size();
  const auto append = [](Row from, Row to) {
    for (int64_t i = 0; i < from.size; i += kLanes) {
      const Floats values = from.get(i);
      to.set(i, hn::IfThenElse(hn::Abs(values) < splat(kF16Overflow), values, splat(NAN)));
    }
  };
  for (const int64_t m : worker.share(op.k.rows)) {
    const int64_t slot = op.slots.row<int32_t>(0)[m];
    if (slot < 0 || slot >= cache.pages() * cache.page_tokens) continue;
    for (int64_t head = 0; head < cache.kv_heads; ++head) {
      const int64_t row =
          cache_row(cache, slot / cache.page_tokens, head, slot % cache.page_tokens);
      append(row_of(op.k, m).slice(head * size, size), row_of(cache.keys, row));
      append(row_of(op.v, m).slice(head * size, size), row_of(cache.values, row));
    }
  }
}

void reserve(const Attention& op, Workspace& workspace) { Buffers(op, workspace); }

std::string details(const Attention& op) {
  const int64_t size = op.cache.head_size();
  std::string exact = fmt::format("tiles of {} queries{}", kTileRows,
                                  HeadsInLanes::suits(1, size)
                                      ? ", or fewer with heads across the lanes"
                                      : ", padded: the head is no whole number of vectors");
  if (op.cache.coding != KvCoding::Float) exact += "; rows decoded to bf16 a block at a time";
  if (!op.packed.keys) return exact;
  Workspace measure(1);
  const PackedSoftmax packed(op, measure);
  return fmt::format("{}; keys {}; values {}", exact, packed.keys().description(),
                     packed.values().description());
}

void run(const Attention& op, Worker& worker, Workspace& workspace) {
  Buffers buffers(op, workspace);
  const AttentionTasks tasks(op, buffers);
  for (const int64_t task : worker.share(tasks.count())) tasks.compute(task);
  if (!tasks.split()) return;
  for (const int64_t query : worker.share(op.q.rows * op.q.cols / op.cache.head_size()))
    tasks.merge(query);
}

PACKDOT_SIMD_END
