// Which keys a token sees, and how they are dealt out to the warps that share them.
#pragma once

#include "backends/cuda/kernels/queries.cuh"
#include "backends/cuda/kernels/token_attention.h"

namespace packdot::cuda {

/// A block's token and heads.
struct TokenTile {
  /// The blocks of a cluster are neighbours. Otherwise those of a page's heads are.
  PACKDOT_DEVICE explicit TokenTile(const TokenArgs& all, bool clustered = false) {
    const AttentionArgs& args = all.attention;
    kv_head = (clustered ? blockIdx.x / args.splits : blockIdx.x) % args.pool.kv_heads;
    const int rest = blockIdx.x / args.pool.kv_heads;
    split = (clustered ? blockIdx.x : rest) % args.splits;
    const int tile = rest / args.splits % args.tiles;
    // Later tokens see more keys, so they go first.
    token = args.sequences.tokens - 1 - rest / args.splits / args.tiles;
    first_head = kv_head * args.heads_per_kv_head + tile * all.tile_queries;
    queries = min(args.heads_per_kv_head - tile * all.tile_queries, all.tile_queries);
    list = all.list_per_tile ? first_head : kv_head;
  }

  /// Reads the sequence and its length. Takes a whole warp.
  PACKDOT_DEVICE void locate(const TokenArgs& all) {
    const Sequences& batch = all.attention.sequences;
    const bool is_step = all.step.slots != nullptr;
    sequence = is_step ? token : sequence_of(batch.query_starts, batch.count, token);
    const Sequence own = batch[sequence];
    first_entry = own.first_entry;
    visible = is_step ? own.length : own.keys_seen_by(token);
    hidden = batch.hidden(visible);
  }

  int token, sequence, kv_head, split;
  int first_head, queries, list;
  int first_entry = 0;
  int visible = 0;  ///< keys
  int hidden = 0;   ///< of those, by the window
};

/// Consecutive keys of one page.
struct Visit {
  int page = 0;
  int first = 0;
  int count = 0;   ///< 0 once there are no more
  int hidden = 0;  ///< of those, by the window; it may be negative
};

/// One warp's share of the keys that are read from one pool, up to `Tokens` at a time. The lanes
/// look up 32 visits at once.
template <int Tokens>
class PageWalk {
 public:
  PACKDOT_DEVICE PageWalk(const TokenArgs& args, const TokenTile& tile, int source)
      : args_(args), tile_(tile), source_(source) {
    const BlockLists& lists = args.lists;
    const int parts = (1 << args.attention.pool.page_shift) / Tokens;
    items_ = lists.blocks ? lists.length * lists.block_pages * parts
                          : (tile.visible + Tokens - 1) / Tokens - tile.hidden / Tokens;
    if (args.sources[source].pages == 0 || tile.visible == 0) items_ = 0;
    // Neighbours go to different blocks, so that a short cache still spreads over the device.
    next_ = warp_index() * args.attention.splits + tile.split;
    if (source == TokenArgs::kExact) next_ = stride() - 1 - next_;
    look_up();
  }

  PACKDOT_DEVICE Visit next() {
    while (found_ == 0 && next_ < items_) look_up();
    if (found_ == 0) return {};
    const int lane = __ffs(found_) - 1;
    found_ &= found_ - 1;
    return {__shfl_sync(kAllLanes, own_.page, lane), __shfl_sync(kAllLanes, own_.first, lane),
            __shfl_sync(kAllLanes, own_.count, lane), __shfl_sync(kAllLanes, own_.hidden, lane)};
  }

 private:
  PACKDOT_DEVICE int stride() const { return blockDim.x / kWarp * args_.attention.splits; }

  /// Exact keys are dealt out backwards and to the last warp first. So they go to the warps that
  /// have fewest compressed ones, and a step's new key is read by the block that appends it.
  PACKDOT_DEVICE void look_up() {
    const int item = next_ + threadIdx.x % kWarp * stride();
    own_ = item < items_ ? find(source_ == TokenArgs::kExact ? items_ - 1 - item : item) : Visit();
    found_ = __ballot_sync(kAllLanes, own_.count > 0);
    next_ += kWarp * stride();
  }

  PACKDOT_DEVICE Visit find(int item) const {
    if (!args_.lists.blocks) item += tile_.hidden / Tokens;
    const int shift = args_.attention.pool.page_shift;
    const int first = item * Tokens & (1 << shift) - 1;
    const int last_place = (tile_.visible - 1) >> shift;
    int place = item * Tokens >> shift;
    if (const BlockLists& lists = args_.lists; lists.blocks) {
      const auto* blocks = reinterpret_cast<const int32_t*>(lists.blocks.row(tile_.token));
      const int64_t block = blocks[tile_.list * lists.length + place / lists.block_pages];
      const int64_t listed = block * lists.block_pages + place % lists.block_pages;
      if (listed < 0 || listed > last_place) return {};
      place = static_cast<int>(listed);
    }
    const int exact =
        args_.sources[TokenArgs::kExact].find(tile_.sequence, tile_.first_entry + place);
    const int packed =
        args_.sources[TokenArgs::kPacked].find(tile_.sequence, tile_.first_entry + place);
    const bool reads_exact = exact >= 0 && (packed < 0 || last_place - place <= args_.exact_pages);
    const int page = reads_exact ? exact : packed;
    if (page < 0 || reads_exact != (source_ == TokenArgs::kExact)) return {};
    const int position = (place << shift) + first;
    if (position + Tokens <= tile_.hidden) return {};
    const AttentionArgs& attention = args_.attention;
    if (attention.mask && attention.allowed<Tokens>(tile_.token, position) == 0) return {};
    return {page, first, min(tile_.visible - position, Tokens), tile_.hidden - position};
  }

  const TokenArgs& args_;
  const TokenTile& tile_;
  int source_;
  int items_;
  int next_;
  Visit own_;
  unsigned found_;
};

}  // namespace packdot::cuda
