#include "backends/cuda/kernels/pages.h"

#include "backends/cuda/kernels/page_values.cuh"
#include "backends/cuda/kernels/queries.cuh"

namespace packdot::cuda {
namespace {

constexpr int kQueries = PageRunArgs::kQueries;

/// A block's page and rows of x.
struct RunBlock {
  PACKDOT_DEVICE explicit RunBlock(const PageRunArgs& args)
      : values({args.layout, args.pages[blockIdx.x % args.count], args.basis}),
        page(args.first_page + blockIdx.x % args.count),
        first_query(blockIdx.x / args.count * kQueries),
        queries(args.queries - first_query) {}

  /// Adds `value` times a column of x.
  PACKDOT_DEVICE void add(const Rows& x, int64_t col, float value, float (&sums)[kQueries]) const {
#pragma unroll
    for (int i = 0; i < kQueries; ++i) {
      if (i < queries) sums[i] = fmaf(load_element(x, first_query + i, col), value, sums[i]);
    }
  }

  PageValues values;
  int64_t page;
  int first_query;
  int queries;
};

/// A warp takes a token, and its lanes the channels.
__global__ void __launch_bounds__(PageRunArgs::kThreads)
    score_pages(const __grid_constant__ PageRunArgs args) {
  const RunBlock block(args);
  const int tokens = args.layout.tokens;
  start_next_kernel();
  wait_for_previous_kernel();
  for (int token = threadIdx.x / kWarp; token < tokens; token += PageRunArgs::kThreads / kWarp) {
    float sums[kQueries] = {};
    for (int channel = threadIdx.x % kWarp; channel < args.layout.head_size; channel += kWarp) {
      block.add(args.x, channel, block.values.at(token, channel), sums);
    }
#pragma unroll
    for (int i = 0; i < kQueries; ++i) {
      const float score = reduce_lanes(sums[i], Sum());
      if (i < block.queries && threadIdx.x % kWarp == 0) {
        store_element(args.y, block.first_query + i, block.page * tokens + token, score);
      }
    }
  }
}

/// A thread takes a channel.
__global__ void __launch_bounds__(PageRunArgs::kThreads)
    mix_pages(const __grid_constant__ PageRunArgs args) {
  const RunBlock block(args);
  const int tokens = args.layout.tokens;
  start_next_kernel();
  wait_for_previous_kernel();
  for (int channel = threadIdx.x; channel < args.layout.head_size; channel += blockDim.x) {
    float sums[kQueries] = {};
    for (int token = 0; token < tokens; ++token) {
      block.add(args.x, block.page * tokens + token, block.values.at(token, channel), sums);
    }
#pragma unroll
    for (int i = 0; i < kQueries; ++i) {
      const int64_t row = block.page * args.queries + block.first_query + i;
      if (i < block.queries) store_element(args.y, row, channel, sums[i]);
    }
  }
}

__global__ void __launch_bounds__(AddPagesArgs::kThreads)
    add_pages(const __grid_constant__ AddPagesArgs args) {
  const int64_t index = int64_t{blockIdx.x} * AddPagesArgs::kThreads + threadIdx.x;
  const int64_t query = index / args.head_size, col = index % args.head_size;
  start_next_kernel();
  wait_for_previous_kernel();
  if (query >= args.queries) return;
  float sum = 0.0F;
#pragma unroll 8
  for (int64_t page = 0; page < args.pages; ++page) {
    sum += load_element(args.parts.row(page * args.queries + query), DType::F32, col);
  }
  if (args.residual) sum += load_element(args.residual, query, col);
  store_element(args.y, query, col, sum);
}

/// A page's relevance is the dot product of its bounds with one vector: the sum of the negative
/// parts of the queries, then that of their positive parts. A lane holds eight elements of it.
PACKDOT_DEVICE Floats<8> relevance_weights(const RelevanceArgs& args, int token, int kv_head,
                                           int first) {
  const int size = args.head_size;
  Floats<8> weights = {};
  with_constant_type(args.q.type, [&](DType type) {
    for (int head = 0; head < args.heads_per_kv_head; ++head) {
      const int64_t start = (int64_t{kv_head} * args.heads_per_kv_head + head) * size;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int col = first + i;
        if (col >= 2 * size) continue;
        const float q =
            load_element(args.q.row(token), type, start + col - (col < size ? 0 : size));
        weights.v[i] += q > 0.0F == (col >= size) ? q : 0.0F;
      }
    }
  });
  return weights;
}

__global__ void __launch_bounds__(RelevanceArgs::kWarps* kWarp)
    relevance(const __grid_constant__ RelevanceArgs args) {
  // Neighbouring warps take the same pages for neighbouring tokens, and so find them in L1.
  const int64_t warp = int64_t{blockIdx.x} * RelevanceArgs::kWarps + threadIdx.x / kWarp;
  const auto token = static_cast<int>(warp % args.tokens);
  const auto kv_head = static_cast<int>(warp / args.tokens % args.kv_heads);
  const int64_t first = warp / args.tokens / args.kv_heads * args.places;
  const int lane = threadIdx.x % kWarp;
  start_next_kernel();
  wait_for_previous_kernel();
  const int64_t left = min(args.valid[token], args.table_places) - first;
  if (left <= 0) return;
  const auto places = static_cast<int>(min(left, int64_t{args.places}));

  const int sequence = sequence_of(args.query_starts, args.sequences, token);
  int page = -1;
  if (sequence < args.sequences && lane < places) {
    page = reinterpret_cast<const int32_t*>(args.page_table.row(sequence))[first + lane];
  }
  float own = page >= 0 && page < args.pages ? 0.0F : INFINITY;
  const unsigned present = __ballot_sync(kAllLanes, own == 0.0F);
  for (int start = 0; start < 2 * args.head_size; start += 8 * kWarp) {
    const int col = start + 8 * lane;
    const Floats<8> weights = relevance_weights(args, token, kv_head, col);
    for (unsigned rest = present; rest != 0; rest &= rest - 1) {
      const int place = __ffs(rest) - 1;
      const int64_t row = int64_t{__shfl_sync(kAllLanes, page, place)} * args.kv_heads + kv_head;
      const Floats<8> bounds = load_floats<8>({args.bounds.data, args.bounds.pitch, DType::F16},
                                              row, col, 2 * args.head_size - col);
      float sum = 0.0F;
#pragma unroll
      for (int i = 0; i < 8; ++i) sum = fmaf(weights.v[i], bounds.v[i], sum);
      sum = reduce_lanes(sum, Sum());
      if (lane == place) own += sum;
    }
  }
  if (lane < places) {
    store_element(args.y, int64_t{kv_head} * args.table_places + first + lane, token, own);
  }
}

}  // namespace

Kernel<PageRunArgs> score_pages_kernel() {
  return make_kernel<PageRunArgs>(score_pages, "score_pages");
}
Kernel<PageRunArgs> mix_pages_kernel() { return make_kernel<PageRunArgs>(mix_pages, "mix_pages"); }
Kernel<AddPagesArgs> add_pages_kernel() {
  return make_kernel<AddPagesArgs>(add_pages, "add_pages");
}
Kernel<RelevanceArgs> relevance_kernel() {
  return make_kernel<RelevanceArgs>(relevance, "relevance");
}

}  // namespace packdot::cuda
