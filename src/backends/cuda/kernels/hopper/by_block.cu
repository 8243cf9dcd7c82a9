// A block is one warpgroup. It takes a task, puts its keys and values in shared memory, and gathers
// their queries 64 at a time. Several share a multiprocessor, so the tensor cores work for one
// while the others load, weigh and store.
//
//   picks.cu     | count the picks | place the bins | sort the picks |
//   a block      | keys, values | gather 64 queries | QK | softmax | PV | store | gather ...
//   its neighbour      | keys, values | gather 64 queries | QK | softmax | PV | store | ...
//   picks.cu                                                    | merge each query's partials |
#include "backends/cuda/kernels/cache_rows.cuh"
#include "backends/cuda/kernels/hopper/by_block.h"
#include "backends/cuda/kernels/hopper/panels.cuh"
#include "backends/cuda/kernels/hopper/wgmma.cuh"
#include "backends/cuda/kernels/page_decoder.cuh"
#include "backends/cuda/kernels/softmax.cuh"

namespace packdot::cuda {
namespace {

template <int HeadSize, DType Type>
class TaskBlock {
  using Plan = ByBlockPlan;
  using Panels = PanelRows<Plan::kKeys>;
  static constexpr int kKeys = Plan::kKeys, kBoxKeys = Plan::kBoxKeys;
  static constexpr int kKeysBytes = kKeys * 2 * HeadSize;
  static constexpr int kUnits = HeadSize / 8;
  static constexpr int kSpan = std::min(HeadSize, 128);  ///< the columns summed at a time
  static constexpr int kTile = 64;                       ///< queries
  static constexpr int kHalf = kWarpgroup / 2;
  static constexpr int kListed = Plan::kTaskQueries / kWarpgroup;
  static constexpr bool kF16 = Type == DType::F16;

  struct alignas(8) Query {
    uint32_t row;
    uint32_t partial : 32 - Plan::kSeenBits;
    uint32_t seen : Plan::kSeenBits;
  };
  static_assert(2 * kKeysBytes + Plan::kTaskQueries * sizeof(Query) ==
                Plan::shared_bytes(HeadSize));

 public:
  PACKDOT_DEVICE TaskBlock(const ByBlockArgs& args, std::byte* shared, const BlockTask& task)
      : args_(args),
        shared_(shared),
        queries_(reinterpret_cast<Query*>(shared + 2 * kKeysBytes)),
        task_(task),
        count_(task.picks * args.list_heads) {}

  PACKDOT_DEVICE void run() {
    SortedPick picks[kListed];
#pragma unroll
    for (int i = 0; i < kListed; ++i) {
      picks[i] = args_.sorted[task_.first + listed_query(i) / args_.list_heads];
    }
#pragma unroll 1
    for (int box = 0; box < Plan::kBoxes; ++box) {
      if (fill_box(box)) continue;
      // What is left of a block is one stretch, since it has two boxes.
      box == 0 ? first_key_ = kBoxKeys : end_key_ = kBoxKeys;
    }
    commit_copies();
    list_queries(picks);
    __syncthreads();
    load_queries(0);
    wait_for_copies<0>();
    fence_proxy_async();
    __syncthreads();
#pragma unroll 1
    for (int first = 0; first < count_; first += kTile) attend(first);
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  static PACKDOT_DEVICE int own_query(int half) {
    return threadIdx.x / kWarp * 16 + lane() / 4 + 8 * half;
  }

  /// Half of the threads take the keys, and half the values. Rows that no query sees may hold NaN
  /// in the pool, so they become zeros. Returns whether the page exists.
  PACKDOT_DEVICE bool fill_box(int box) const {
    const PackedAttentionArgs& all = args_.attention;
    const PagePool& pool = all.pool;
    const bool keys = threadIdx.x < kHalf;
    std::byte* to = shared_ + (keys ? 0 : kKeysBytes) + box * kBoxKeys * Panels::kPitch;
    const int kv_head = task_.bin / args_.head_bins, own_bin = task_.bin % args_.head_bins;
    const int entry = own_bin / args_.ages + (box * kBoxKeys >> pool.page_shift);
    const int row = entry / all.sequences.entries, col = entry % all.sequences.entries;
    const int count = min(task_.keys - box * kBoxKeys, kBoxKeys);
    const int page =
        count > 0 ? reinterpret_cast<const int32_t*>(all.page_table.row(row))[col] : -1;
    const KeyRows rows = pool.rows(page, kv_head, box * kBoxKeys, count);
    if constexpr (kF16) {
      const int packed = count > 0 ? all.packed.find(row, col) : -1;
      if (packed >= 0 && (box < own_bin % args_.ages || rows.count == 0)) {
        const PageSide& side = keys ? all.packed.keys : all.packed.values;
        const std::byte* bytes = side.pages.row(int64_t{packed} * pool.kv_heads + kv_head);
        for (int at = threadIdx.x % kHalf * 128; at < side.reading.bytes; at += kHalf * 128) {
          prefetch_to_l2(bytes + at);
        }
        PageDecoder<HeadSize, Panels, kHalf / kWarp>(to).fill(side, bytes, bytes);
        return true;
      }
    }
    if (pool.plain()) {
      const std::byte* from = (keys ? pool.keys : pool.values).row(rows.first);
#pragma unroll 4
      for (unsigned i = threadIdx.x % kHalf; i < kBoxKeys * kUnits; i += kHalf) {
        copy_async(to + Panels::offset(i / kUnits, i % kUnits * 8), from + 16 * i,
                   i / kUnits < rows.count);
      }
    } else {
      CacheRows<HeadSize, Panels, kBoxKeys, kHalf>(pool, keys, rows).fill(to);
    }
    return rows.count > 0;
  }

  /// Of this thread's share of the task. Copies of the last query fill up its tile.
  PACKDOT_DEVICE unsigned listed_query(int i) const {
    return min(i * kWarpgroup + static_cast<int>(threadIdx.x), count_ - 1);
  }

  PACKDOT_DEVICE void list_queries(const SortedPick (&picks)[kListed]) const {
    const unsigned heads = args_.list_heads;
#pragma unroll
    for (int i = 0; i < kListed; ++i) {
      const unsigned pick = picks[i].pick, head = listed_query(i) % heads;
      queries_[i * kWarpgroup + threadIdx.x] = {
          pick / args_.lists.length * heads + head, pick * heads + head,
          static_cast<unsigned>(min(picks[i].seen, end_key_))};
    }
  }

  PACKDOT_DEVICE void load_queries(int first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = queries_[min(first + own_query(half), count_ - 1)].row;
      to_log2_[half] = args_.to_log2[row];
#pragma unroll
      for (int i = 0; i < kUnits / 4; ++i) {
        q_[half][i] = __ldcg(args_.queries + (row * kUnits + lane() % 4) + 4 * i);
      }
    }
  }

  PACKDOT_DEVICE void score(float (&scores)[kKeys / 2]) const {
    const SharedOperand keys(shared_);
    uint32_t steps[HeadSize / 16][4];
#pragma unroll
    for (int i = 0; i < kUnits / 2; ++i) {
      const uint4& unit = q_[i % 2][i / 2];
      steps[i / 2 * 2][i % 2] = unit.x, steps[i / 2 * 2][i % 2 + 2] = unit.y;
      steps[i / 2 * 2 + 1][i % 2] = unit.z, steps[i / 2 * 2 + 1][i % 2 + 2] = unit.w;
    }
    pin(steps);
    begin_products();
#pragma unroll
    for (int step = 0; step < HeadSize / 16; ++step) {
      wgmma<kF16 ? Product::F16 : Product::Bf16>(scores, steps[step],
                                                 keys.at(Panels::step_along(step)), step > 0);
    }
    commit_products();
    wait_for_products<0>();
    pin(scores);
    pin(steps);
  }

  PACKDOT_DEVICE void mix(uint32_t (&weights)[kKeys / 16][4], int col,
                          float (&sums)[kSpan / 2]) const {
    const SharedOperand values(shared_ + kKeysBytes + Panels::offset(0, col), Panels::kPanelStride);
    pin(weights);
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      wgmma<kF16 ? Product::F16Transposed : Product::Bf16Transposed>(
          sums, weights[step], values.at(16 * step * Panels::kPitch), step > 0);
    }
    commit_products();
    wait_for_products<0>();
    pin(sums);
    pin(weights);
  }

  PACKDOT_DEVICE void attend(int first) {
    const Query own[2] = {queries_[first + own_query(0)], queries_[first + own_query(1)]};
    const float to_log2[2] = {to_log2_[0], to_log2_[1]};
    float scores[kKeys / 2];
    score(scores);
    // Even after the last tile: behind a branch, the compiler waits for these loads at once.
    load_queries(first + kTile);
    if (__any_sync(kAllLanes, first_key_ > 0 || own[0].seen < kKeys || own[1].seen < kKeys)) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const int key = i / 4 * 8 + i % 2;
        const int end = static_cast<int>(own[i / 2 % 2].seen) - lane() % 4 * 2;
        if (key < first_key_ || key >= end) scores[i] = -INFINITY;
      }
    }
    OnlineSoftmax softmax[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax[half].template weigh<kKeys / 4>(
          to_log2[half], [&](int i) -> float& { return scores[i / 2 * 4 + 2 * half + i % 2]; });
    }
    uint32_t weights[kKeys / 16][4];
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      weights[i / 4][i % 4] = narrow(Type, scores[2 * i], scores[2 * i + 1]);
    }
#pragma unroll
    for (int col = 0; col < HeadSize; col += kSpan) {
      float sums[kSpan / 2];
      mix(weights, col, sums);
      store(first, own, softmax, col, sums);
    }
  }

  PACKDOT_DEVICE void store(int first, const Query (&own)[2], const OnlineSoftmax (&softmax)[2],
                            int col, const float (&sums)[kSpan / 2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = reduce_lanes<4>(softmax[half].total, Sum());
      const float inverse = fast_reciprocal(total);
      const auto word = [&](int n) {
        return narrow(Type, sums[4 * n + 2 * half] * inverse, sums[4 * n + 2 * half + 1] * inverse);
      };
      if (first + own_query(half) >= count_) continue;
      const uint32_t row = own[half].partial;
      if (col == 0 && lane() % 4 == 0)
        args_.partial_lse[row] = softmax[half].largest + __log2f(total);
#pragma unroll
      for (int n = 0; n < kSpan / 8; n += 4) {
        __stcs(args_.partials + (row * kUnits + lane() % 4) + col / 8 + n,
               uint4{word(n), word(n + 1), word(n + 2), word(n + 3)});
      }
    }
  }

  const ByBlockArgs& args_;
  std::byte* shared_;
  Query* queries_;
  BlockTask task_;
  int count_;  ///< of queries
  int first_key_ = 0;
  int end_key_ = kKeys;

  uint4 q_[2][kUnits / 4];
  float to_log2_[2];
};

/// The next of all heads' tasks. One with no picks comes after the last.
PACKDOT_DEVICE BlockTask take_task(const ByBlockArgs& args) {
  int index = atomicAdd(&args.totals->taken, 1);
  for (int head = 0; head < args.attention.pool.kv_heads; ++head) {
    const int tasks = args.totals[head].tasks;
    if (index < tasks) return args.tasks[head * args.head_tasks + index];
    index -= tasks;
  }
  return {};
}

template <int HeadSize, DType Type>
__global__ void __launch_bounds__(kWarpgroup, ByBlockPlan::blocks_at_once(HeadSize))
    by_block(const __grid_constant__ ByBlockArgs args) {
  extern __shared__ __align__(1024) std::byte shared[];
  __shared__ BlockTask task;
  start_next_kernel();
  wait_for_previous_kernel();
  while (true) {
    if (threadIdx.x == 0) task = take_task(args);
    __syncthreads();
    if (task.picks == 0) return;
    TaskBlock<HeadSize, Type>(args, shared, task).run();
  }
}

}  // namespace

Kernel<ByBlockArgs> by_block_kernel(int head_size, DType operands) {
  const auto of_type = [&]<DType Type>() {
    return head_size == 64    ? by_block<64, Type>
           : head_size == 128 ? by_block<128, Type>
                              : by_block<256, Type>;
  };
  return make_kernel<ByBlockArgs>(operands == DType::BF16 ? of_type.operator()<DType::BF16>()
                                                          : of_type.operator()<DType::F16>(),
                                  "by_block");
}

}  // namespace packdot::cuda
