#include "packdot/kv_cache.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "core/math.h"
#include "ops/op.h"
#include "ops/operands.h"
#include "runtime/paged_attention.h"

namespace packdot {
namespace {

std::shared_ptr<PagePool> make_pool(const Device& device, const KvCacheShape& shape,
                                    const KvOptions& options) {
  check_count("the number of layers", shape.layers, kMostLayers);
  check_count("the number of heads", shape.heads, kMostHeads);
  check_count("the number of KV heads", shape.kv_heads, kMostHeads);
  check(shape.heads % shape.kv_heads == 0, "{} heads are not a multiple of {} KV heads",
        shape.heads, shape.kv_heads);
  check_count("the head size", shape.head_size, kMaxHeadSize);
  check_capacity(shape.context, shape.sequences, shape.batch_tokens);
  for (const LayerFormats& each : options.layers)
    check(!each.kv_head,
          "a KvCache takes formats by layer, and only a model takes them by KV head");
  const PoolShape pool = {shape.layers,    shape.kv_heads,
                          shape.head_size, ceil_div(shape.context, kPageTokens),
                          shape.sequences, shape.batch_tokens};
  check_kv_options(options, pool, device);
  return std::make_shared<PagePool>(device, pool, options);
}

}  // namespace

struct KvCache::State {
  State(const Device& device, const KvCacheShape& shape, const KvOptions& options)
      : device(device),
        shape(shape),
        pool(make_pool(device, shape, options)),
        attention(device, pool, options, shape.batch_tokens) {
    IndexArena largest;
    const PageTables measured(*pool, shape.batch_tokens,
                              std::min(shape.sequences, shape.batch_tokens), largest);
    host_indices.resize(largest.size());
    indices = device.allocate(DType::I32, 1, largest.size());
    for (int s = 0; s < shape.sequences; ++s) lists.push_back(std::make_unique<PageList>(pool));
  }

  PageList& list(int64_t sequence) const {
    check(sequence >= 0 && sequence < shape.sequences,
          "there is no sequence {}: the cache has 0 to {}", sequence, shape.sequences - 1);
    return *lists[sequence];
  }

  /// The exact pages of a pass stay until now, so that `truncate` can take any of it back.
  void retire() {
    pass.clear();
    for (const auto& each : lists) each->retire();
  }

  int64_t pass_tokens() const {
    return std::transform_reduce(pass.begin(), pass.end(), int64_t{0}, std::plus(),
                                 [](const Growth& growth) { return growth.tokens; });
  }

  PageTables tables_in(void* memory) const {
    IndexArena arena(memory);
    return {*pool, pass_tokens(), std::ssize(pass), arena};
  }

  std::vector<Op> ops_for(const KvLayerPass& layer) const {
    check(!pass.empty(), "attend: no pass has begun; call advance first");
    check(layer.layer >= 0 && layer.layer < shape.layers,
          "attend: there is no layer {}: the cache has 0 to {}", layer.layer, shape.layers - 1);
    const int64_t tokens = pass_tokens();
    Operands operands("attend", device.uses_handles());
    operands.reads({"q", &layer.q, tokens, int64_t{shape.heads} * shape.head_size});
    operands.reads({"k", &layer.k, tokens, int64_t{shape.kv_heads} * shape.head_size});
    operands.reads({"v", &layer.v, tokens, layer.k.cols});
    operands.writes({"y", &layer.y, tokens, layer.q.cols});

    const PageTables tables = tables_in(indices.tensor().memory);
    std::vector<Op> ops = {KvAppend{layer.k, layer.v, tables.slots, pool->exact(layer.layer)}};
    // Whether or not a page fills, so that a captured pass serves the later ones.
    attention.add_upkeep(tables, layer.layer, layer.k, pool->compresses(), ops);
    Attention& last = attention.add_attention(tables, layer.layer, layer.q, layer.y, ops);
    last.scale = layer.scale;
    last.sinks = layer.sinks;
    last.mask = layer.mask;
    // Before the append has changed anything.
    if (layer.sinks || layer.mask) device.workspace_bytes(last);
    return ops;
  }

  Device device;
  KvCacheShape shape;
  std::shared_ptr<PagePool> pool;
  PagedAttention attention;
  std::vector<std::unique_ptr<PageList>> lists;
  std::vector<Growth> pass;
  std::vector<int32_t> host_indices;
  Buffer indices;
};

KvCache::KvCache(const Device& device, const KvCacheShape& shape, const KvOptions& options)
    : state_(std::make_unique<State>(device, shape, options)) {}

KvCache::KvCache(KvCache&&) noexcept = default;
KvCache& KvCache::operator=(KvCache&&) noexcept = default;
KvCache::~KvCache() = default;

const KvCacheShape& KvCache::shape() const { return state_->shape; }

int64_t KvCache::length(int sequence) const { return state_->list(sequence).tokens(); }

size_t KvCache::bytes_in_use() const { return state_->pool->bytes_in_use(); }

size_t KvCache::bytes_per_token() const { return state_->pool->bytes_per_token(); }

void KvCache::advance(std::span<const int32_t> counts, void* stream) {
  State& state = *state_;
  const KvCacheShape& shape = state.shape;
  check(std::ssize(counts) == shape.sequences, "there are {} counts for {} sequences",
        counts.size(), shape.sequences);
  int64_t total = 0;
  for (int s = 0; s < shape.sequences; ++s) {
    check(counts[s] >= 0, "sequence {} cannot gain {} tokens", s, counts[s]);
    check(length(s) + counts[s] <= shape.context, "{} tokens do not fit in the context of {}",
          length(s) + counts[s], shape.context);
    total += counts[s];
  }
  check(total > 0 && total <= shape.batch_tokens,
        "a pass takes from 1 to batch_tokens = {} tokens, not {}", shape.batch_tokens, total);

  state.retire();
  int grown = 0;
  try {
    for (; grown < shape.sequences; ++grown) {
      if (counts[grown] == 0) continue;
      state.pass.push_back({&state.list(grown), counts[grown]});
      state.list(grown).grow(counts[grown]);
    }
    int32_t* const host = state.host_indices.data();
    const std::span<const int32_t> used(host, state.tables_in(host).fill(*state.pool, state.pass));
    state.device.upload(state.indices.tensor().slice_cols(0, std::ssize(used)), std::as_bytes(used),
                        stream);
  } catch (...) {
    state.pass.clear();
    for (int s = 0; s < grown; ++s) state.list(s).truncate(length(s) - counts[s]);
    throw;
  }
}

size_t KvCache::workspace_bytes(const KvLayerPass& pass) const {
  size_t bytes = 0;
  for (const Op& op : state_->ops_for(pass)) {
    bytes = std::max(bytes, state_->device.workspace_bytes(op));
  }
  return bytes;
}

void KvCache::attend(const KvLayerPass& pass, const Launch& launch) {
  for (const Op& op : state_->ops_for(pass)) state_->device.run(op, launch);
}

std::vector<Op> KvCache::ops(const KvLayerPass& pass) const { return state_->ops_for(pass); }

void KvCache::truncate(int sequence, int64_t length) {
  PageList& list = state_->list(sequence);
  check(length >= 0, "a sequence cannot be cut to {} tokens", length);
  if (length >= list.tokens()) return;
  const int64_t kept = list.kept_by(length);
  check(kept == length,
        "sequence {} can be cut to {} tokens but not to {}, inside a compressed or shared page",
        sequence, kept, length);
  state_->pass.clear();
  list.truncate(length);
}

void KvCache::reorder(std::span<const int32_t> sources, void* stream) {
  State& state = *state_;
  check(sources.size() == state.lists.size(), "there are {} sources for {} sequences",
        sources.size(), state.lists.size());
  std::vector<const PageList*> originals;
  for (const int32_t source : sources) originals.push_back(&state.list(source));
  state.retire();

  // The first to ask gets the list itself. Those that nobody wants go before any copy is made.
  std::vector<std::unique_ptr<PageList>> lists(sources.size());
  for (size_t s = 0; s < sources.size(); ++s) {
    lists[s] = std::move(state.lists[sources[s]]);
    if (!lists[s]) lists[s] = std::make_unique<PageList>(state.pool);
  }
  state.lists = std::move(lists);
  for (size_t s = 0; s < sources.size(); ++s) {
    if (state.lists[s].get() != originals[s]) state.lists[s] = originals[s]->clone(stream);
  }
}

}  // namespace packdot
