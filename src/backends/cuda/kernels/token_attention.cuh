// Each warp walks its own pages, with one buffer for keys and one for values: while it works on
// either, the other is being filled. Pages arrive as they are stored, and are decoded in registers
// on their way to the tensor cores. The warps meet only to merge their states.
#pragma once

#include "backends/cuda/kernels/key_runs.cuh"
#include "backends/cuda/kernels/low_rank.cuh"
#include "backends/cuda/kernels/page_values.cuh"
#include "backends/cuda/kernels/token_queries.cuh"

namespace packdot::cuda {

/// `Type` is that of the tensor cores' operands: F16, unless the cache is BF16. Keys of `LowRank`
/// have a kernel of their own, since their code would slow the others' loop.
template <int HeadSize, bool WholePages, DType Type, bool LowRank = false>
class TokenBlock {
  static constexpr int kPacked = TokenArgs::kPacked, kExact = TokenArgs::kExact;
  static constexpr int kRun = TokenPlan::kRunKeys, kPage = kCodedPageTokens;
  static constexpr int kPitch = run_pitch(HeadSize);
  static constexpr int kScorePitch = TokenPlan::kScorePitch;
  static constexpr int kStatePitch = HeadSize + 4;
  using Queries = TokenQueries<HeadSize, Type>;
  static_assert(sizeof(Queries) == TokenPlan::query_bytes(HeadSize));

 public:
  PACKDOT_DEVICE TokenBlock(const TokenArgs& args, std::byte* shared, const TokenTile& tile)
      : args_(args),
        tile_(tile),
        queries_(*reinterpret_cast<Queries*>(shared)),
        buffers_(shared + sizeof(Queries)),
        keys_(buffers_ + warp_index() * args.plan.warp_bytes()),
        values_(keys_ + args.plan.key_bytes),
        scores_(reinterpret_cast<float*>(values_ + args.plan.value_bytes)) {}

  /// Leaves the state of each warp in shared memory. Pages come from memory behind the queries,
  /// which would otherwise queue for microseconds, unless they are `Prefetched`.
  template <bool Prefetched = false>
  PACKDOT_DEVICE void attend() {
    if (!Prefetched) queries_.load(args_, tile_, scores_);
    tile_.locate(args_);
    if constexpr (WholePages) {
      PageWalk<kPage> pages(args_, tile_, kPacked);
      PageWalk<kRun> runs(args_, tile_, kExact);
      const Visit first = start(pages, kPacked);
      if (Prefetched) queries_.load(args_, tile_, scores_);
      if (const kv::PageLayout& keys = args_.sources[kPacked].keys.layout;
          LowRank && keys.fixed_basis())
        LowRankPage::store_fixed_basis(keys, keys_);
      __syncthreads();
      follow(pages, kPacked, first);
      restore_sums(args_.sources[kPacked].values.reading);
      follow(runs, kExact, start(runs, kExact));
    } else {
      __syncthreads();
#pragma unroll 1
      for (int source = kPacked; source <= kExact; ++source) {
        PageWalk<kRun> runs(args_, tile_, source);
        follow(runs, source, start(runs, source));
      }
    }
    store_state();
    __syncthreads();
  }

  /// Four elements of the block's state for a query.
  PACKDOT_DEVICE SoftmaxState state(int query, int col) const {
    return SoftmaxState::merge<TokenPlan::most_warps(HeadSize), HeadSize>(
        reinterpret_cast<const float*>(buffers_) + query * kStatePitch, args_.plan.warp_bytes() / 4,
        blockDim.x / kWarp, col);
  }

  /// Only one split of a token takes in the sink.
  PACKDOT_DEVICE void write(int64_t row, int query, int col, SoftmaxState state, bool sinks) const {
    const AttentionArgs& args = args_.attention;
    const int size = args.pool.head_size;
    const int64_t head = tile_.first_head + query;
    const float sink = args.sinks && sinks ? args.sinks[head] : -INFINITY;
    const float scale = args.value_scale * add_sink(sink, state.largest, state.total);
    store_floats(args.out.y, row, head * size + col, size - col, state.result(scale));
    if (col == 0) store_lse(args.out.lse, row, head, state.largest, state.total);
  }

  PACKDOT_DEVICE void write_split() const {
    constexpr int kQuads = HeadSize / 4;
    const int64_t row = int64_t{tile_.token} * args_.attention.splits + tile_.split;
    for (int i = threadIdx.x; i < tile_.queries * kQuads; i += blockDim.x) {
      const int query = i / kQuads, col = i % kQuads * 4;
      write(row, query, col, state(query, col), tile_.split == 0);
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }

  template <int Tokens>
  PACKDOT_DEVICE Visit start(PageWalk<Tokens>& walk, int source) const {
    const Visit first = walk.next();
    request<Tokens>(source, true, first);
    request<Tokens>(source, false, first);
    return first;
  }

  template <int Tokens>
  PACKDOT_DEVICE void follow(PageWalk<Tokens>& walk, int source, Visit visit) {
    const PageSource& from = args_.sources[source];
    const float to_log2 = queries_.to_log2[source][lane() / 4];
#pragma unroll 1
    while (visit.count > 0) {
      const Visit next = walk.next();
      receive();
      score<Tokens>(from.keys, queries_.operands[source]);
      __syncwarp();
      request<Tokens>(source, true, next);
      weigh<Tokens>(to_log2, visit);
      receive();
      mix<Tokens>(from.values.reading);
      __syncwarp();
      request<Tokens>(source, false, next);
      visit = next;
    }
  }

  template <int Tokens>
  PACKDOT_DEVICE void request(int source, bool keys, const Visit& visit) const {
    const PagePool& pool = args_.attention.pool;
    const PageSide& side = keys ? args_.sources[source].keys : args_.sources[source].values;
    const int size = pool.head_size;
    std::byte* to = keys ? keys_ : values_;
    std::byte* page = side.pages.row(int64_t{visit.page} * pool.kv_heads + tile_.kv_head);
    if (visit.count <= 0) {
    } else if (side.reading.codes == PageCodes::Halves) {
#pragma unroll 1
      for (int row = 0; row < Tokens; row += kRun) {
        request_run<HeadSize>(to + row * kPitch, {page, 2 * size},
                              {visit.first + row, visit.count - row}, size);
      }
    } else if constexpr (Tokens == kPage) {
      constexpr int kStep = 16 * kWarp, kSteps = 10;
#pragma unroll 1
      for (int first = 0; first < side.reading.bytes; first += kSteps * kStep) {
        const int own = first + 16 * lane();
#pragma unroll
        for (int at = 0; at < kSteps * kStep; at += kStep) {
          copy_async_if(to + own + at, page + own + at, at < side.reading.bytes - own);
        }
      }
    } else if (!WholePages && source == kExact) {
      const KeyRows rows = pool.rows(visit.page, tile_.kv_head, visit.first, visit.count);
      RunReader<HeadSize>(pool, keys, rows).fill(to);
    } else if constexpr (!WholePages && Type == DType::F16) {
      const PageValues values({side.layout, page});
#pragma unroll 1
      for (int i = lane(); i < kRun * HeadSize; i += kWarp) {
        const int row = i / HeadSize, col = i % HeadSize;
        const float value =
            row < visit.count && col < size ? values.at(visit.first + row, col) : 0.0F;
        reinterpret_cast<uint16_t*>(to + row * kPitch)[col] = pack_finite_f16x2(value, 0.0F);
      }
    }
    commit_copies();
  }

  static PACKDOT_DEVICE void receive() {
    wait_for_copies<1>();
    __syncwarp();
  }

  template <int Tokens, int Octets, class Body>
  static PACKDOT_DEVICE void with_strip(const PageReading& reading, Body body) {
    if constexpr (Tokens == kPage) {
      if (reading.codes != PageCodes::Halves) return with_coded_strip<Octets>(reading.codes, body);
    }
    body.template operator()<HalvesStrip<kPitch, Octets>>();
  }

  template <int Tokens>
  PACKDOT_DEVICE void score(const PageSide& side, const StepTerms* queries) const {
    const PageReading& reading = side.reading;
    if constexpr (Tokens == kPage && LowRank) {
      return LowRankPage(side.layout, keys_).score(queries, scores_, kScorePitch);
    } else if constexpr (Tokens == kPage) {
      if (reading.per_channel) {
        ColumnSums<kPage> sums;
        with_affine_strip<1>(reading.codes, [&]<class Strip>() {
          sum_across_rows<Strip, HeadSize, Type>(reading, keys_, queries, sums);
        });
        return sums.store(scores_, kScorePitch);
      }
    }
    with_strip<Tokens, span_of(HeadSize) / 32>(reading, [&]<class Strip>() {
      sum_along_rows<Strip, Tokens, HeadSize, Type>(reading, keys_, queries, scores_);
    });
  }

  /// Replaces the scores by their weights, as an operand.
  template <int Tokens>
  PACKDOT_DEVICE void weigh(float to_log2, const Visit& visit) {
    const auto* own = reinterpret_cast<const float2*>(scores_ + lane() / 4 * kScorePitch);
    float2 pairs[Tokens / 8];
#pragma unroll
    for (int i = 0; i < Tokens / 8; ++i) pairs[i] = own[4 * i + lane() % 4];
    const auto score = [&](int i) -> float& {
      return i % 2 == 0 ? pairs[i / 2].x : pairs[i / 2].y;
    };
    if (visit.count < Tokens || visit.hidden > 0) {
#pragma unroll
      for (int i = 0; i < Tokens / 4; ++i) {
        const int key = i / 2 * 8 + i % 2 + lane() % 4 * 2;
        if (key < visit.hidden || key >= visit.count) score(i) = -INFINITY;
      }
    }
    if (args_.attention.mask) {
      const uint64_t allowed =
          args_.attention.allowed<Tokens>(tile_.token, tile_.hidden - visit.hidden) >>
          lane() % 4 * 2;
#pragma unroll
      for (int i = 0; i < Tokens / 4; ++i) {
        if ((allowed >> (i / 2 * 8 + i % 2) & 1) == 0) score(i) = -INFINITY;
      }
    }
    const float shrink = softmax_.weigh<Tokens / 4>(to_log2, score);
    __syncwarp();
#pragma unroll
    for (int step = 0; step < Tokens / 16; ++step) {
      weights()[step][lane()] = {narrow(Type, score(4 * step), score(4 * step + 1)),
                                 narrow(Type, score(4 * step + 2), score(4 * step + 3))};
    }
    if (__all_sync(kAllLanes, shrink == 1.0F)) return;
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float factor = __shfl_sync(kAllLanes, shrink, lane() % 4 * 8 + 4 * query);
#pragma unroll
      for (int col = 0; col < sums_.kOwn; ++col) sums_.at(query, col) *= factor;
    }
  }

  PACKDOT_DEVICE StepTerms* weights() const { return reinterpret_cast<StepTerms*>(scores_); }

  template <int Tokens>
  PACKDOT_DEVICE void mix(const PageReading& reading) {
    with_strip<Tokens, HeadSize / 64>(reading, [&]<class Strip>() {
      sum_across_rows<Strip, Tokens, Type>(reading, values_, weights(), sums_);
    });
  }

  /// From sums of decoded codes to sums of values.
  PACKDOT_DEVICE void restore_sums(const PageReading& reading) {
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const auto sum = [&](int col) -> float& { return sums_.at(query, col); };
      if (reading.rotated != 0) rotate_groups<HeadSize / 8, 4>(reading.rotated, sum);
#pragma unroll
      for (int col = 0; col < sums_.kOwn; ++col) sum(col) *= reading.gain();
    }
  }

  PACKDOT_DEVICE void store_state() {
    auto* states = reinterpret_cast<float*>(keys_);
    sums_.store(states, kStatePitch);
    const float2 ends = {softmax_.largest, reduce_lanes<4>(softmax_.total, Sum())};
    if (lane() % 4 == 0) {
      *reinterpret_cast<float2*>(states + lane() / 4 * kStatePitch + HeadSize) = ends;
    }
  }

  const TokenArgs& args_;
  TokenTile tile_;
  Queries& queries_;
  std::byte* buffers_;
  std::byte* keys_;  ///< in the end, the warp's state
  std::byte* values_;
  float* scores_;

  OnlineSoftmax softmax_;
  ColumnSums<HeadSize> sums_;
};

}  // namespace packdot::cuda
