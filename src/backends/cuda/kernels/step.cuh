// A decode step's norms, rotation, append and attention in one kernel. On short caches its time is
// that of its dependent loads, so there are only two rounds of them: the new token with the page
// table, then the keys, which by then are in L2.
//
// Each warp walks runs of keys on its own. Their states merge in the block, then among the blocks
// that split the keys, by way of an `Exchange`.
// Where a sequence has several new tokens, each is a step of its own, which works out the keys
// and values of those before it again instead of waiting for them.
//
//   before the wait   | page table -> prefetch keys and values to L2 |
//   after it          | q, k, v, page table | norm, RoPE, append | QK | online softmax | PV |
//                                           `- cp.async: keys, values -^                  |
//   merge             warps -> shared memory -> exchange -> one block -> y  <-------------'
#pragma once

#include "backends/cuda/kernels/compact_pages.cuh"
#include "backends/cuda/kernels/exchange.cuh"
#include "backends/cuda/kernels/key_runs.cuh"
#include "backends/cuda/kernels/rope.cuh"
#include "backends/cuda/kernels/softmax.cuh"
#include "backends/cuda/kernels/step_walk.cuh"

namespace packdot::cuda {

template <int HeadSize, StepKind Kind, class Exchange>
class StepBlock {
  static constexpr bool kSeveral = Kind == StepKind::Several, kCompact = Kind == StepKind::Compact;
  static constexpr int kWarps = StepPlan::kWarps;
  static constexpr int kWalkers = StepPlan{HeadSize}.walkers();
  static constexpr int kKeys = StepPlan{HeadSize}.keys();
  static constexpr int kQueries = StepPlan::kMostQueries;
  static constexpr int kMostFresh = kSeveral ? StepPlan::kMostTokens : 1;
  static constexpr int kPitch = run_pitch(HeadSize);
  static constexpr int kStatePitch = StepPlan{HeadSize}.state_pitch();
  static constexpr int kLanePairs = HeadSize / 2 / kWarp;
  using Walk = std::conditional_t<kCompact, CompactWalk, RunWalk<kKeys>>;
  using Pages = CompactPages<HeadSize>;
  using Operand = uint32_t[HeadSize / 32][4];
  static_assert(kQueries <= kWarps, "a warp merges one query");

  struct Shared {
    /// A warp's keys and values, and in the end its states.
    alignas(16) std::byte runs[kWalkers][2][std::max(16 * kPitch, kCompact ? Pages::kBytes : 0)];
    /// In f16: the queries, then the key and the value of each new token, from the last one back.
    alignas(16) std::byte heads[kQueries + 2 * kMostFresh][kPitch];
    typename Exchange::Shared exchange;
    float to_log2[kQueries];
  };
  static_assert(sizeof(Shared) <= kPortableSharedBytes);

  struct Head {
    RopePair pairs[kLanePairs];
    int position;
  };

 public:
  PACKDOT_DEVICE StepBlock(const StepArgs& args, std::byte* shared)
      : args_(args), shared_(*reinterpret_cast<Shared*>(shared)) {}

  PACKDOT_DEVICE void run() {
    start_next_kernel();
    Exchange exchange(args_, shared_.exchange, group_, warp_);
    if constexpr (Exchange::kStartsEarly) prefetch();
    wait_for_previous_kernel();

    find_sequence();
    length_ = load_length();
    Walk walk(args_, sequence_, rank_, warp_);
    const int slot = args_.slots[row_];
    const Head head = load_head(warp_);
    const Head second = kSeveral ? load_head(warp_ + kWarps) : Head{};
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i)
      frequencies_[i] = args_.rope.frequencies[lane() + i * kWarp];
    const int rounds = max((length_ - window_start(args_, length_) + kKeys - 1) / kKeys, 1);
    if (rank_ >= rounds) return;
    walk.start(length_);
    const Stop page = walk.next_page(), run = walk.next_run();
    request(kKeysPart, page, run);
    request(kValuesPart, page, run);
    const int blocks = min(rounds, args_.splits);
    if (blocks > 1) exchange.announce();

    // Every block needs the queries, and those with new keys need them too. One appends the last.
    const bool appends = (rounds - 1) % args_.splits == rank_;
    const int first_fresh = max(length_ - fresh_ - window_start(args_, length_), 0);
    const bool has_fresh = appends || (kSeveral && first_fresh / kKeys % args_.splits == rank_);
    const int heads = has_fresh ? group_ + 2 * fresh_ : group_;
    const auto finish = [&](int index, const Head& own) {
      finish_head(index, own, appends && index >= group_ && age(index) == 0 ? slot : -1);
    };
    if (warp_ < heads) finish(warp_, head);
    if (kSeveral && warp_ + kWarps < heads) finish(warp_ + kWarps, second);
    if (const int last = warp_ + (kSeveral ? 2 : 1) * kWarps; last < heads)
      finish(last, load_head(last));
    __syncthreads();
    if (kCompact || run.key < length_) attend(walk, page, run);
    __syncthreads();
    merge(exchange, blocks);
  }

 private:
  static constexpr int kKeysPart = 0, kValuesPart = 1;

  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE const Rows& pool(int part) const {
    return part == kKeysPart ? args_.pool.keys : args_.pool.values;
  }
  /// A lane looks at a sequence. A padding row gets the first, and none of its keys.
  PACKDOT_DEVICE void find_sequence() {
    if constexpr (kSeveral) {
      const int own = min(lane(), args_.sequences - 1);
      const int first = __ldcg(args_.query_starts + own),
                end = __ldcg(args_.query_starts + own + 1);
      const unsigned owners = __ballot_sync(kAllLanes, first >= 0 && first <= row_ && row_ < end);
      sequence_ = max(__ffs(owners) - 1, 0);
      fresh_ = owners ? min(row_ - __shfl_sync(kAllLanes, first, sequence_) + 1, kMostFresh) : 1;
      later_ = owners ? __shfl_sync(kAllLanes, end, sequence_) - 1 - row_ : args_.most_keys;
    }
  }
  /// The keys that this row sees.
  PACKDOT_DEVICE int load_length() const {
    return max(min(max(__ldcg(args_.lengths + sequence_), 0), args_.most_keys) - later_, 0);
  }

  /// The indices may still be changing, but a wrong guess costs only time.
  PACKDOT_DEVICE void prefetch() {
    find_sequence();
    prefetch_rope_constants(args_.rope, heads_of(warp_));
    if (args_.sinks && warp_ == 0) prefetch_to_l2(args_.sinks + kv_head_ * group_);
    const int length = load_length();
    Walk walk(args_, sequence_, rank_, warp_);
    walk.start(length);
    if (const Stop stop = walk.next_page(); kCompact && stop.key < length) {
      for (int at = lane() % 16 * 128; at < Pages::kBytes; at += 16 * 128)
        prefetch_to_l2(packed_page(lane() / 16, stop.page) + at);
    }
#pragma unroll
    for (int i = 0; i < (kCompact ? 2 : 1); ++i) {
      const auto [key, page] = walk.next_run();
      const KeyRows rows = args_.pool.rows(page, kv_head_, key, length - key);
#pragma unroll
      for (int at = 0; at < 2 * HeadSize && lane() % 16 < rows.count; at += 128)
        prefetch_to_l2(pool(lane() / 16).row(rows.first + lane() % 16) + at);
    }
  }

  PACKDOT_DEVICE const std::byte* packed_page(int part, int page) const {
    const Rows& pages = part == kKeysPart ? args_.packed.keys : args_.packed.values;
    return pages.row(int64_t{page} * args_.pool.kv_heads + kv_head_);
  }

  // `index` counts the rows of Shared::heads.

  /// How many tokens before this row's its own lies.
  PACKDOT_DEVICE int age(int index) const {
    return kSeveral ? min(max(index - group_, 0) / 2, fresh_ - 1) : 0;
  }
  PACKDOT_DEVICE int part_of(int index) const { return (index - group_) & 1; }
  PACKDOT_DEVICE const RotatedHeads& heads_of(int index) const {
    return index < group_ ? args_.rope.q : part_of(index) == kKeysPart ? args_.rope.k : args_.v;
  }

  PACKDOT_DEVICE Head load_head(int index) const {
    const RopeArgs& rope = args_.rope;
    const RotatedHeads& rotated = heads_of(index);
    const Rows& from = rotated.values;
    const int64_t number = index < group_ ? kv_head_ * group_ + index : kv_head_;
    const int row = row_ - age(index);
    Head head = {.position = rope.positions[row]};
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      head.pairs[i] =
          RopePair::load(rope, lane() + i * kWarp, from.row(row) + 4 * HeadSize * number,
                         DType::F32, rotated.norm_weight.data, DType::F32);
    }
    return head;
  }

  /// Also appends it, unless `slot` is -1.
  PACKDOT_DEVICE void finish_head(int index, const Head& head, int slot) const {
    const RopeArgs& rope = args_.rope;
    const bool is_query = index < group_;
    float squares = 0.0F;
    for (const RopePair& pair : head.pairs) squares += pair.squares();
    const float factor = norm_factor(rope, heads_of(index), squares);
    float2 values[kLanePairs];
    float largest = 0.0F;
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const RopePair& pair = head.pairs[i];
      const float2 turn = RopePair::turn(static_cast<float>(head.position), frequencies_[i]);
      values[i] = is_query || part_of(index) == kKeysPart
                      ? pair.turned(turn, rope.magnitude * factor)
                      : float2{pair.value.x * factor * pair.weight.x,
                               pair.value.y * factor * pair.weight.y};
      largest = fmaxf(largest, fmaxf(fabsf(values[i].x), fabsf(values[i].y)));
    }
    const QueryScale scale(__uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest))),
                           args_.scale);
    if (is_query && lane() == 0) shared_.to_log2[index] = scale.to_log2;

    const KeyRows cached = args_.pool.rows(slot >> args_.pool.page_shift, kv_head_, slot, 1);
    const float to_f16 = is_query ? scale.factor : 1.0F;
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const int2 cols = RopePair::cols(rope, lane() + i * kWarp);
      const uint32_t pair =
          pack_f16x2(nan_beyond_f16(values[i].x * to_f16), nan_beyond_f16(values[i].y * to_f16));
      const auto store = [&](std::byte* row) {
        reinterpret_cast<uint16_t*>(row)[cols.x] = half_of(pair, 0);
        reinterpret_cast<uint16_t*>(row)[cols.y] = half_of(pair, 1);
      };
      store(shared_.heads[index]);
      if (cached.count > 0) store(pool(part_of(index)).row(cached.first));
    }
  }

  /// Leaves out the new tokens, which are not in the cache yet.
  PACKDOT_DEVICE void request(int part, int key, int page) const {
    if (key < length_) {
      request_run<HeadSize>(shared_.runs[warp_][part], pool(part),
                            args_.pool.rows(page, kv_head_, key, length_ - fresh_ - key));
    }
    commit_copies();
  }

  /// Compressed pages come before the runs.
  PACKDOT_DEVICE void request(int part, Stop page, Stop run) const {
    if (!kCompact || page.key >= length_) return request(part, run.key, run.page);
    Pages::request(shared_.runs[warp_][part], packed_page(part, page.page), part == kValuesPart);
  }

  /// From the lanes that have a query's scores to those that have its sums.
  static PACKDOT_DEVICE void spread(float own, float (&factors)[2]) {
    factors[0] = __shfl_sync(kAllLanes, own, lane() % 4 * 8);
    factors[1] = __shfl_sync(kAllLanes, own, lane() % 4 * 8 + 4);
  }

  PACKDOT_DEVICE void attend_pages(Walk& walk, Stop page, Stop run, const Operand& q, float to_log2,
                                   OnlineSoftmax& softmax, Pages& pages) const {
    const auto read = [&](int part, Stop next, auto body) {
      wait_for_copies<1>();
      __syncwarp();
      body(shared_.runs[warp_][part]);
      __syncwarp();
      request(part, next, run);
    };
#pragma unroll 1
    while (page.key < length_) {
      const Stop next = walk.next_page();
      float scores[16], shrink[2];
      read(kKeysPart, next, [&](const std::byte* keys) { Pages::score(keys, q, scores); });
      if (page.key + kCodedPageTokens > length_) {
#pragma unroll
        for (int i = 0; i < 16; ++i)
          scores[i] = page.key + Pages::token_of(i) < length_ ? scores[i] : -INFINITY;
      }
      spread(softmax.weigh<16>(to_log2, [&](int i) -> float& { return scores[i]; }), shrink);
      read(kValuesPart, next, [&](const std::byte* values) { pages.mix(values, scores, shrink); });
      page = next;
    }
  }

  /// Returns this lane's row for ldmatrix.
  PACKDOT_DEVICE const std::byte* receive(int part, int key) const {
    std::byte* run = shared_.runs[warp_][part];
    wait_for_copies<1>();
    __syncwarp();
#pragma unroll 1
    for (int back = max(length_ - key - 16, 0); back < min(fresh_, length_ - key); ++back) {
      if (lane() >= HeadSize / 8) break;
      reinterpret_cast<uint4*>(run + (length_ - 1 - back - key) * kPitch)[lane()] =
          reinterpret_cast<const uint4*>(shared_.heads[group_ + 2 * back + part])[lane()];
    }
    __syncwarp();
    return run + (lane() % 8 + lane() / 16 * 8) * kPitch + lane() / 8 % 2 * 16;
  }

  /// The queries are the rows of the scores and the columns of the sums, so the weights are in the
  /// right lanes for the second product, and none of its rows is wasted.
  PACKDOT_DEVICE void attend(Walk& walk, Stop first_page, Stop run) const {
    Operand q;
    const auto load_queries = [&](int i) {
      load_matrices(q[i], shared_.heads[min(lane() % 8, group_ - 1)] + 64 * i + lane() / 8 * 16);
    };
    constexpr bool kKeepsQueries = HeadSize <= 128;  // the sums of wider ones fill the registers
#pragma unroll
    for (int i = 0; i < HeadSize / 32 && kKeepsQueries; ++i) load_queries(i);
    const float to_log2 = shared_.to_log2[min(lane() / 4, group_ - 1)];
    OnlineSoftmax softmax;
    Pages pages;
    if constexpr (kCompact) attend_pages(walk, first_page, run, q, to_log2, softmax, pages);
    const float largest_in_pages = softmax.largest;
    float sums[HeadSize / 16][4] = {};
#pragma unroll 1
    while (run.key < length_) {
      const int key = run.key;
      const int visible =
          args_.pool.rows(run.page, kv_head_, key, length_ - key).count - lane() % 4 * 2;
      const int hidden = max(length_ - args_.window, 0) - key - lane() % 4 * 2;
      run = walk.next_run();

      float scores[2][4] = {};
      const std::byte* keys = receive(kKeysPart, key);
#pragma unroll
      for (int d = 0; d < HeadSize / 16; ++d) {
        if (!kKeepsQueries && d % 2 == 0) load_queries(d / 2);
        const uint32_t a[4] = {q[d / 2][d % 2 * 2], 0, q[d / 2][d % 2 * 2 + 1], 0};
        uint32_t k[4];
        load_matrices(k, keys + 32 * d);
        mma_f16(scores[0], a, k[0], k[1]);
        mma_f16(scores[1], a, k[2], k[3]);
      }
      __syncwarp();
      request(kKeysPart, run.key, run.page);

      const auto score = [&](int i) -> float& { return scores[i / 2][i % 2]; };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = i / 2 * 8 + i % 2;
        score(i) = row >= hidden && row < visible ? score(i) : -INFINITY;
      }
      float shrink[2];
      spread(softmax.weigh<4>(to_log2, score), shrink);
      const std::byte* values = receive(kValuesPart, key);
#pragma unroll
      for (int d = 0; d < HeadSize / 16; ++d) {
        uint32_t v[4];
        load_matrices_transposed(v, values + 32 * d);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[d][i] *= shrink[i % 2];
        mma_f16(sums[d], v, pack_f16x2(score(0), score(1)), pack_f16x2(score(2), score(3)));
      }
      __syncwarp();
      request(kValuesPart, run.key, run.page);
    }

    auto* states = reinterpret_cast<float*>(shared_.runs[warp_]);
#pragma unroll
    for (int i = 0; i < HeadSize / 4; ++i) {
      states[(lane() % 4 * 2 + i % 2) * kStatePitch + i / 2 * 8 + lane() / 4] = sums[i / 4][i % 4];
    }
    if (kCompact && first_page.key < length_) {
      float shrink[2];
      spread(largest_in_pages == softmax.largest ? 1.0F
                                                 : fast_exp2(largest_in_pages - softmax.largest),
             shrink);
      __syncwarp();
      pages.add_to(states, kStatePitch, shrink);
    }
    const float2 ends = {softmax.largest, reduce_lanes<4>(softmax.total, Sum())};
    if (lane() % 4 == 0)
      *reinterpret_cast<float2*>(states + lane() / 4 * kStatePitch + HeadSize) = ends;
  }

  /// A warp takes a query, in each of the `blocks` that had keys.
  PACKDOT_DEVICE void merge(const Exchange& exchange, int blocks) const {
    const int query = warp_;
    if (query >= group_) return;
    const float sink = args_.sinks ? args_.sinks[kv_head_ * group_ + query] : -INFINITY;
    const auto state = [&](int col) {
      return SoftmaxState::merge<kWalkers, HeadSize>(
          reinterpret_cast<const float*>(shared_.runs) + query * kStatePitch,
          sizeof(shared_.runs[0]) / sizeof(float),
          kCompact ? kWalkers : (length_ - window_start(args_, length_) - rank_ * kKeys + 15) / 16,
          col);
    };
    merge_blocks<HeadSize>(exchange, blocks, state,
                           [&](int col, const SoftmaxState& all) { store(query, col, all, sink); });
  }

  PACKDOT_DEVICE void store(int query, int col, SoftmaxState state, float sink) const {
    const float shrink = add_sink(sink, state.largest, state.total);
    store_floats(args_.y, row_, (int64_t{kv_head_} * group_ + query) * HeadSize + col, 4,
                 state.result(shrink));
  }

  const StepArgs& args_;
  Shared& shared_;
  int warp_ = warp_index();
  int rank_ = blockIdx.x % args_.splits;
  int kv_head_ = blockIdx.x / args_.splits % args_.pool.kv_heads;
  int row_ = blockIdx.x / args_.splits / args_.pool.kv_heads;
  int sequence_ = row_;
  int fresh_ = 1;  ///< the new tokens of the sequence up to this row
  int later_ = 0;  ///< and after it
  int group_ = args_.rope.q.heads / args_.pool.kv_heads;
  int length_;
  float frequencies_[kLanePairs];
};

template <int HeadSize, StepKind Kind, template <int> class Exchange>
__global__ void __launch_bounds__(StepPlan::kWarps* kWarp, 2)
    step(const __grid_constant__ StepArgs args) {
  extern __shared__ __align__(16) std::byte shared[];
  StepBlock<HeadSize, Kind, Exchange<HeadSize>>(args, shared).run();
}

template <template <int> class Exchange>
Kernel<StepArgs> step_kernel_with(int head_size, StepKind kind) {
  using enum StepKind;
  const auto with = [&]<int HeadSize>() {
    if constexpr (HeadSize <= 128) {
      if (kind == Compact) return step<HeadSize, Compact, Exchange>;
    }
    return kind == Several ? step<HeadSize, Several, Exchange> : step<HeadSize, Plain, Exchange>;
  };
  return make_kernel<StepArgs>(head_size == 64    ? with.template operator()<64>()
                               : head_size == 128 ? with.template operator()<128>()
                                                  : with.template operator()<256>(),
                               "step");
}

}  // namespace packdot::cuda
