#pragma once

#include <algorithm>
#include <array>

#include "backends/cuda/kernels/kernel.h"
#include "backends/cuda/kernels/page_source.h"
#include "backends/cuda/kernels/sequences.h"
#include "backends/cuda/layout.h"
#include "packdot/ops.h"

namespace packdot::cuda {

/// Consecutive rows of a pool.
struct KeyRows {
  int64_t first = 0;
  int count = 0;
};

/// KvPages, as kernels take it.
struct PagePool {
  Rows keys;
  Rows values;
  Rows key_scales;  ///< these two are just for nvfp4
  Rows value_scales;
  KvCoding coding;
  int64_t pages;
  int kv_heads;
  int head_size;
  int page_shift;  ///< log2 of the tokens in a page
  bool aligned;    ///< whether rows can be read eight elements at a time

  /// Whether rows are copied to shared memory as they are.
  constexpr bool plain() const { return aligned && coding == KvCoding::Float; }

  /// None, if the page is outside the pool.
  constexpr KeyRows rows(int page, int head, int token, int count) const {
    if (page < 0 || page >= pages || count <= 0) return {};
    const int in_page = token & ((1 << page_shift) - 1);
    return {((int64_t{page} * kv_heads + head) << page_shift) + in_page, count};
  }
};

/// The heads that the kernels take without padding.
constexpr bool is_tile_head_size(int64_t size) { return size == 64 || size == 128 || size == 256; }

inline constexpr int kWidestTileHead = 256;
/// Likewise for wider heads, which column_attention takes.
constexpr bool is_column_head_size(int64_t size) { return size == 512 || size == 576; }

/// The bytes of a key or value in shared memory. The padding keeps ldmatrix free of bank conflicts.
constexpr int run_pitch(int head_size) { return 2 * head_size + 16; }

/// Attention::selected. Without lists, every page is seen.
struct BlockLists {
  Rows blocks;
  int length;
  int block_pages;
};

inline constexpr int kAppendThreads = 256;

/// A thread copies eight elements of a key and of its value.
struct AppendArgs {
  Rows k;
  Rows v;
  int64_t tokens;
  const int32_t* slots;
  PagePool pool;
};

/// A block takes some *queries* of one sequence and KV head: its tokens times the heads that share
/// that KV head (GQA), so that those heads fill the tensor cores' rows and read each key once.
/// Warps divide the queries when there are many, and each stage's keys when there are few.
struct AttentionShape {
  int head_size;  ///< smaller heads are padded with zeros
  int query_warps;
  int key_warps;
  int keys;  ///< in a stage
  /// If not 0, the second stage has just this room for a compressed page of keys and one of values.
  int arrival_bytes = 0;

  static constexpr int kStages = 2;

  constexpr int threads() const { return query_warps * key_warps * kWarp; }
  constexpr int queries() const { return 16 * query_warps; }
  constexpr int second_bytes() const {
    return arrival_bytes > 0 ? arrival_bytes : keys * run_pitch(head_size);
  }
  /// Floats: a warp's weighted sum for one query, then its largest score and its total weight.
  constexpr int state_pitch() const { return head_size + 8; }
  constexpr int shared_bytes() const {
    return std::max(2 * (keys * run_pitch(head_size) + second_bytes()),
                    queries() * key_warps * state_pitch() * 4);
  }
};

/// The last is just for compressed pages, which are decoded whole.
inline constexpr std::array<AttentionShape, 7> kAttentionShapes = {{
    {.head_size = 64, .query_warps = 1, .key_warps = 4, .keys = 64},
    {.head_size = 64, .query_warps = 4, .key_warps = 1, .keys = 64},
    {.head_size = 128, .query_warps = 1, .key_warps = 4, .keys = 64},
    {.head_size = 128, .query_warps = 8, .key_warps = 1, .keys = 64},
    {.head_size = 256, .query_warps = 1, .key_warps = 2, .keys = 32},
    {.head_size = 256, .query_warps = 4, .key_warps = 1, .keys = 32},
    {.head_size = 256, .query_warps = 4, .key_warps = 1, .keys = 64, .arrival_bytes = 16 * 1024},
}};
static_assert(std::ranges::all_of(kAttentionShapes, [](const AttentionShape& shape) {
  constexpr int kStaticBytes = 64;
  return shape.shared_bytes() + kStaticBytes <= kPortableSharedBytes;
}));

constexpr int attention_shape(int head_size, bool few_queries) {
  const auto suits = [&](const AttentionShape& each) {
    return each.head_size >= head_size && (each.key_warps > 1) == few_queries;
  };
  return static_cast<int>(std::ranges::find_if(kAttentionShapes, suits) - kAttentionShapes.begin());
}

constexpr int packed_attention_shape(int head_size) {
  return head_size == 256 ? kAttentionShapes.size() - 1 : attention_shape(head_size, false);
}

/// The merge takes this many at a time, since a lane holds one split's weight.
inline constexpr int kMostSplits = kWarp;

/// Results for `splits` disjoint runs of keys: split s of token m is row m · splits + s.
struct AttentionResults {
  Rows y;
  Rows lse;
};

struct AttentionArgs {
  Rows q;
  int heads_per_kv_head;
  PagePool pool;
  Rows page_table;
  Sequences sequences;
  float scale;  ///< with the tensor scale of the keys
  float value_scale;
  int tiles;  ///< of queries: an upper bound, since the true counts are on the device
  int splits;
  AttentionResults out;
  const float* sinks;  ///< optional; the first split counts them
  Rows mask;           ///< optional

  /// The bits of a token's mask from `key` on, which is a multiple of `Count`.
  template <int Count>
  constexpr uint64_t allowed(int token, int key) const {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(mask.row(token)) + key / 32;
    if constexpr (Count == 64) return static_cast<uint64_t>(words[1]) << 32 | words[0];
    return words[0] >> key % 32 & ~0U >> (32 - Count) % 32;
  }
};

/// For many queries, heads of 64, 128 or 256, and aligned pages of kCodedPageTokens.
struct PackedAttentionArgs : AttentionArgs {
  PageSource packed;
  int exact_pages;
};

/// For a list that more queries share than the token kernel takes. `tiles` counts all tokens'
/// tiles.
struct ListedAttentionArgs : AttentionArgs {
  BlockLists lists;
};

inline constexpr int kMergeWarps = 4;

/// A warp takes 32 elements of one head of one token.
struct MergeArgs {
  AttentionResults partial;
  AttentionResults out;
  int tokens;
  int heads;
  int head_size;
  int splits;
};

Kernel<AppendArgs> append_kernel();
Kernel<AttentionArgs> attention_kernel(size_t shape);
Kernel<PackedAttentionArgs> packed_attention_kernel(int head_size);
Kernel<ListedAttentionArgs> listed_attention_kernel(int head_size);
Kernel<MergeArgs> merge_kernel();

}  // namespace packdot::cuda
