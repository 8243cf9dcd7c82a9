#pragma once

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/softmax.cuh"

namespace packdot::cuda {

/// The sequence that owns a token, or `sequences` for padding. Takes a whole warp.
PACKDOT_DEVICE int sequence_of(const int32_t* query_starts, int sequences, int token) {
  int started = 0;
  for (int s = 1 + threadIdx.x % kWarp; s <= sequences; s += kWarp) {
    started += query_starts[s] <= token;
  }
  return __reduce_add_sync(kAllLanes, started);
}

/// From the state of a softmax, unless `lse` is absent.
PACKDOT_DEVICE void store_lse(const Rows& lse, int64_t row, int64_t head, float largest,
                              float total) {
  if (lse) reinterpret_cast<float*>(lse.row(row))[head] = (largest + log2f(total)) * kLn2;
}

/// A block's share of an attention: up to `Queries` queries of one sequence and KV head, and a
/// stretch of their keys.
template <int Queries, int Keys>
struct QueryTile {
  /// Takes a whole warp.
  PACKDOT_DEVICE explicit QueryTile(const AttentionArgs& args) : QueryTile(args, {}) {
    const int group = args.heads_per_kv_head, tile = index();

    // Sequence s starts at tile (queries before it) / Queries + s, which leaves each one enough
    // tiles and needs no prefix sum. The padding rows are one more sequence, with no keys.
    const Sequences& all = args.sequences;
    const auto first_tile_of = [&](int s) { return all.start_of(s) * group / Queries + s; };
    int started = 0;
    for (int s = 1 + threadIdx.x % kWarp; s <= all.count; s += kWarp) {
      started += first_tile_of(s) <= tile;
    }
    sequence = __reduce_add_sync(kAllLanes, started);

    own = all[sequence];
    first_query = (tile - first_tile_of(sequence)) * Queries;
    const int left = (own.end_token - own.first_token) * group - first_query;
    queries = first_query < 0 ? 0 : min(left, Queries);
    take_share(window_start(), queries > 0 ? keys_seen_by(queries - 1) : 0);
  }

  /// For a kernel that deals out the tiles itself, and has no splits. It has to choose the keys.
  PACKDOT_DEVICE QueryTile(const AttentionArgs& args, int sequence, const Sequence& own,
                           int kv_head, int first_query)
      : args(args),
        sequence(sequence),
        kv_head(kv_head),
        split(0),
        own(own),
        first_query(first_query),
        queries(min((own.end_token - own.first_token) * args.heads_per_kv_head - first_query,
                    Queries)) {}

  /// Where the earliest window starts, rounded down to a run of keys but not to an earlier page.
  PACKDOT_DEVICE int window_start() const {
    const int step = min(1 << args.pool.page_shift, kCodedPageTokens);
    return args.sequences.hidden(keys_seen_by(0)) & -step;
  }

  PACKDOT_DEVICE void take_share(int first, int end) {
    const int share = (max(end - first, 0) + args.splits * Keys - 1) / (args.splits * Keys) * Keys;
    first_key = first + split * share;
    end_key = min(first_key + share, end);
  }

  PACKDOT_DEVICE int token_of(int query) const {
    return own.first_token + (first_query + query) / args.heads_per_kv_head;
  }
  PACKDOT_DEVICE int head_of(int query) const {
    return kv_head * args.heads_per_kv_head + (first_query + query) % args.heads_per_kv_head;
  }
  PACKDOT_DEVICE int keys_seen_by(int query) const { return own.keys_seen_by(token_of(query)); }

  /// For a query that sees `seen` keys, and all later ones: no mask is needed before this key.
  PACKDOT_DEVICE int all_seen_before(int seen) const { return seen; }
  /// For that query and all earlier ones: from this key on, none has left the window.
  PACKDOT_DEVICE int none_hidden_from(int seen) const { return args.sequences.hidden(seen); }
  /// How many keys of the box that starts at `key` such a query sees. It may be out of range.
  PACKDOT_DEVICE int seen_from(int key, int seen) const { return seen - key; }
  /// Likewise, how many at the start of the box have left its window.
  PACKDOT_DEVICE int hidden_from(int key, int seen) const {
    return args.sequences.hidden(seen) - key;
  }

  /// The bits of a query's mask for the `Count` keys from `key` on.
  template <int Count>
  PACKDOT_DEVICE uint64_t allowed(int query, int key) const {
    return args.allowed<Count>(token_of(min(query, queries - 1)), key);
  }

  PACKDOT_DEVICE float sink_of(int query) const {
    return args.sinks && split == 0 ? args.sinks[head_of(query)] : -INFINITY;
  }

  PACKDOT_DEVICE int page_at(int place) const {
    return reinterpret_cast<const int32_t*>(args.page_table.row(sequence))[own.first_entry + place];
  }

  /// The `most` keys from `key` on, as far as they are this block's.
  PACKDOT_DEVICE KeyRows rows_from(int key, int most) const {
    const int page = key < end_key ? page_at(key >> args.pool.page_shift) : -1;
    return args.pool.rows(page, kv_head, key, min(end_key - key, most));
  }

  PACKDOT_DEVICE int64_t result_row(int query) const {
    return int64_t{token_of(query)} * args.splits + split;
  }
  PACKDOT_DEVICE void store_lse(int query, float largest, float total) const {
    cuda::store_lse(args.out.lse, result_row(query), head_of(query), largest, total);
  }

  const AttentionArgs& args;
  int sequence, kv_head, split;
  Sequence own;
  int first_query, queries;  // of the block, counted in the sequence; none if not positive
  int first_key, end_key;

 protected:
  struct Unplaced {};

  PACKDOT_DEVICE QueryTile(const AttentionArgs& args, Unplaced)
      : args(args),
        kv_head(keys_index() % args.pool.kv_heads),
        split(keys_index() / args.pool.kv_heads) {}

  // With a mask, later queries see more keys, so they go first in all heads. Without one, the tiles
  // of a head run together and share its keys in L2.

  PACKDOT_DEVICE int keys_index() const {
    return args.sequences.causal ? blockIdx.x % (args.pool.kv_heads * args.splits)
                                 : blockIdx.x / args.tiles;
  }
  PACKDOT_DEVICE int index() const {
    return args.sequences.causal ? args.tiles - 1 - blockIdx.x / (args.pool.kv_heads * args.splits)
                                 : blockIdx.x % args.tiles;
  }
};

/// Word i of lane t, among four neighbours, trades places with word t of lane i. The tensor cores
/// want two elements of every eight in a lane, and memory wants all eight.
PACKDOT_DEVICE void transpose_in_quad(uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d) {
  const auto trade = [](uint32_t& low, uint32_t& high, int apart) {
    const bool odd = (threadIdx.x & apart) != 0;
    const uint32_t got = __shfl_xor_sync(kAllLanes, odd ? low : high, apart);
    low = odd ? got : low;
    high = odd ? high : got;
  };
  trade(a, b, 1), trade(c, d, 1);
  trade(a, c, 2), trade(b, d, 2);
}

/// A warp's 16 queries as an operand of the tensor cores, each scaled to the top of f16's range.
/// Half 0 is row g of lane 4g + t, and half 1 is row g + 8.
template <int HeadSize>
struct WarpQueries {
  /// With `InOctets`, the heads are whole and their rows aligned. A head that is wider than
  /// `HeadSize` is taken from `first_col` on.
  template <bool InOctets = false, class Tile>
  PACKDOT_DEVICE void load(const Tile& tile, int first, int first_col = 0) {
    const AttentionArgs& args = tile.args;
    const int lane = threadIdx.x % kWarp;
    const int head_size = args.pool.head_size;
    const auto own = [&](int half) { return min(first + lane / 4 + 8 * half, tile.queries - 1); };
    float q[2][HeadSize / 4];
    with_constant_type(args.q.type, [&](DType type) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const std::byte* row = args.q.row(tile.token_of(own(half))) +
                               int64_t{tile.head_of(own(half))} * head_size * size_of(type);
#pragma unroll
        for (int i = 0; i < HeadSize / 4; ++i) {
          if constexpr (InOctets) {
            const int col = first_col + i / 8 * 32 + lane % 4 * 8;
            q[half][i] = load_aligned<8>(row + col * size_of(type), type).v[i % 8];
          } else {
            const int col = first_col + i / 2 * 8 + lane % 4 * 2 + i % 2;
            q[half][i] = col < head_size ? load_element(row, type, col) : 0.0F;
          }
        }
      }
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = 0.0F;
      for (const float v : q[half]) largest = fmaxf(largest, fabsf(v));
      const QueryScale scale(reduce_lanes<4>(largest, Max()), args.scale);
#pragma unroll
      for (int i = 0; i < HeadSize / 4; i += 2) {
        steps[i / 4][i % 4 + half] =
            pack_f16x2(q[half][i] * scale.factor, q[half][i + 1] * scale.factor);
      }
#pragma unroll
      for (int step = 0; step < HeadSize / 16 && InOctets; step += 2) {
        transpose_in_quad(steps[step][half], steps[step][half + 2], steps[step + 1][half],
                          steps[step + 1][half + 2]);
      }
      to_log2[half] = scale.to_log2;
      seen[half] = tile.keys_seen_by(own(half));
    }
  }

  uint32_t steps[HeadSize / 16][4];
  float to_log2[2];
  int seen[2];  ///< keys
};

}  // namespace packdot::cuda
