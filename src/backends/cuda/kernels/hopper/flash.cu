// Flash attention for many queries. One thread has TMA copy pages into a ring, or with compressed
// pages four warps decode them into it. Two warpgroups of 64 queries take turns on the tensor cores
// (ping-pong), so that one's online softmax runs beside the other's wgmmas.
//
//   producer     | K0 V0 | K1 V1 | K2 V2 | ...      each with its own filled and drained barriers
//
//   warpgroup 0  | QK(n), PV(n-1) |   softmax(n)   | QK(n+1), PV(n) |  softmax(n+1)
//                                 \ pass_turn     /                 \
//   warpgroup 1  |  softmax(n-1)  | QK(n), PV(n-1) |   softmax(n)   | QK(n+1), PV(n)
//
// Heads of over 256 leave room for one stage only. The warpgroups then run side by side, and the
// keys come in two halves, so that each buffer is refilled while the other two are multiplied.
#include "backends/cuda/kernels/hopper/flash.h"
#include "backends/cuda/kernels/hopper/panels.cuh"
#include "backends/cuda/kernels/hopper/wgmma.cuh"
#include "backends/cuda/kernels/packed_tile.cuh"
#include "backends/cuda/kernels/page_decoder.cuh"

namespace packdot::cuda {
namespace {

template <int HeadSize, class Args>
class FlashBlock {
  static constexpr bool kPacked = kIsPacked<Args>;
  static constexpr FlashPlan plan() { return {HeadSize, kPacked}; }
  static constexpr bool kWide = plan().wide();
  static constexpr bool kSliced = plan().slices() > 1;
  static constexpr int kValueCols = plan().value_cols();
  static constexpr int kSharedQueryCols = plan().shared_query_cols();
  static constexpr int kFrontCols = kSliced ? 256 : 0;  ///< the first half of the keys
  static constexpr int kKeys = plan().keys();
  static constexpr int kBoxKeys = FlashPlan::kBoxKeys;
  static constexpr int kBoxes = kKeys / kBoxKeys;
  static constexpr int kStages = plan().stages();
  static constexpr int kWarps = FlashPlan::kQueries / 16;
  static constexpr int kKeysBytes = kKeys * 2 * HeadSize;
  static constexpr int kQueriesAt = plan().queries_at();
  static constexpr int kHeaderAt = plan().header_at();
  static_assert(kBoxKeys == kCodedPageTokens);

  using Panels = PanelRows<kKeys>;
  using QueryPanels = PanelRows<FlashPlan::kQueries>;

  /// A page's unused rows may hold NaN, which no weight would cancel. A box with fewer keys is
  /// therefore copied from before its first row, where TMA reads zeros, and `gaps` says
  /// how many of those come before the keys.
  struct Header {
    StageBarriers keys[kStages];
    StageBarriers values[kStages];
    StageBarriers front;
    Barrier staged[2 * kBoxes];
    int gaps[kStages][kBoxes];
  };
  static_assert(sizeof(Header) <= FlashPlan::kHeaderBytes &&
                plan().shared_bytes() <= kWholeSharedBytes);

 public:
  PACKDOT_DEVICE FlashBlock(const FlashArgs<Args>& args, std::byte* shared)
      : args_(args),
        shared_(shared),
        header_(*reinterpret_cast<Header*>(shared + kHeaderAt)),
        tile_(args.attention) {}

  PACKDOT_DEVICE void run() {
    if (tile_.queries <= 0) return;
    if (threadIdx.x == 0) {
      constexpr int kProducers = kPacked ? 2 * kWarp : 1;
      for (StageBarriers& stage : header_.keys) stage.init(kProducers, kWarps);
      for (StageBarriers& stage : header_.values) stage.init(kProducers, kWarps);
      if constexpr (kSliced) header_.front.init(kProducers, kWarps);
      for (Barrier& staged : header_.staged) staged.init(1);
    }
    publish_barriers();
    if (warp_ >= kWarps) {
      release_registers<kPacked ? 56 : 24>();
      if constexpr (kPacked) {
        decode_pages((warp_ - kWarps) / 2, warp_ % kBoxes);
      } else if constexpr (kSliced) {
        if (warp_ < kWarps + 2 && lane() == 0) copy_slices(warp_ == kWarps);
      } else if (threadIdx.x == kWarps * kWarp) {
        copy_pages();
      }
    } else {
      claim_registers<kPacked ? 224 : 240>();
      if (tile_.first_key < tile_.end_key) load_queries();
#pragma unroll
      for (int i = 0; i < kValueCols / 2; ++i) sums_[i] = 0.0F;
      if (tile_.first_key < tile_.end_key) attend();
      write();
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE std::byte* keys(int stage) const { return shared_ + stage * 2 * kKeysBytes; }
  PACKDOT_DEVICE std::byte* values(int stage) const { return keys(stage) + kKeysBytes; }

  static PACKDOT_DEVICE int first_value_col() { return kSliced ? blockIdx.y * kValueCols : 0; }

  template <int Cols = HeadSize>
  static PACKDOT_DEVICE void copy_exact(std::byte* to, int box, const CUtensorMap& map, int place,
                                        int gap, Barrier& filled, int first_col = 0) {
#pragma unroll
    for (int panel = 0; panel < Cols / kPanelCols; ++panel) {
      copy_box(to + (panel * kKeys + box * kBoxKeys) * kPanelBytes, map,
               first_col + panel * kPanelCols, -gap, place, filled);
    }
  }

  PACKDOT_DEVICE void copy_pages() const {
    RingCursor at;
    for (int key = tile_.first_key; key < tile_.end_key; key += kKeys, at.advance(kStages)) {
      int place[kBoxes], gap[kBoxes];
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const KeyRows rows = tile_.rows_from(key + box * kBoxKeys, kBoxKeys);
        place[box] = static_cast<int>(rows.first / kBoxKeys);
        gap[box] = kBoxKeys - rows.count;
      }
      const auto copy = [&](std::byte* to, const CUtensorMap& map, Barrier& filled) {
        filled.arrive_expecting(kKeysBytes);
#pragma unroll
        for (int box = 0; box < kBoxes; ++box)
          copy_exact(to, box, map, place[box], gap[box], filled);
      };
      header_.keys[at.stage].drained.wait(at.parity ^ 1);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) header_.gaps[at.stage][box] = gap[box];
      copy(keys(at.stage), args_.keys, header_.keys[at.stage].filled);
      header_.values[at.stage].drained.wait(at.parity ^ 1);
      copy(values(at.stage), args_.values, header_.values[at.stage].filled);
    }
  }

  /// The values have a thread of their own, since they are drained after the next keys.
  PACKDOT_DEVICE void copy_slices(bool of_keys) const {
    int parity = 1;
    for (int key = tile_.first_key; key < tile_.end_key; key += kKeys, parity ^= 1) {
      const KeyRows rows = tile_.rows_from(key, kBoxKeys);
      const int place = static_cast<int>(rows.first / kBoxKeys), gap = kBoxKeys - rows.count;
      const auto copy = [&]<int Cols>(std::byte* to, int first_col, Barrier& filled) {
        filled.arrive_expecting(kKeys * 2 * Cols);
        copy_exact<Cols>(to, 0, of_keys ? args_.keys : args_.values, place, gap, filled, first_col);
      };
      if (of_keys) {
        header_.front.drained.wait(parity);
        copy.template operator()<kFrontCols>(keys(0), 0, header_.front.filled);
        header_.keys[0].drained.wait(parity);
        header_.gaps[0][0] = gap;
        copy.template operator()<HeadSize - kFrontCols>(keys(0) + kKeys * 2 * kFrontCols,
                                                        kFrontCols, header_.keys[0].filled);
      } else {
        header_.values[0].drained.wait(parity);
        copy.template operator()<kValueCols>(values(0), first_value_col(),
                                             header_.values[0].filled);
      }
    }
  }

  /// A warp, or two, fill one box of every stage: of the keys if `part` is 0, and else of the
  /// values.
  PACKDOT_DEVICE void decode_pages(int part, int box) const {
    constexpr int kBoxBytes = kKeysBytes / kBoxes, kBoxWarps = 2 / kBoxes;
    constexpr int kStagedAt = plan().staged_at(), kStagedBytes = plan().staged_bytes();
    const PageSide& side = part == 0 ? args_.attention.packed.keys : args_.attention.packed.values;
    const bool copies =
        side.reading.codes != PageCodes::Other && side.reading.bytes <= kStagedBytes;
    const bool leads = threadIdx.x % (kBoxWarps * kWarp) == 0;
    std::byte* staged = shared_ + kStagedAt + (part * kBoxes + box) * kStagedBytes;
    Barrier& arrived = header_.staged[part * kBoxes + box];
    const auto request = [&](const BoxSource& from) {
      if (!from.packed || !copies || !leads) return;
      arrived.arrive_expecting(side.reading.bytes);
      copy_bytes(staged, side.pages.row(from.place), side.reading.bytes, arrived);
    };
    BoxSource next = tile_.box_at(tile_.first_key + box * kBoxKeys);
    request(next);
    RingCursor at;
#pragma unroll 1
    for (int key = tile_.first_key, parity = 0; key < tile_.end_key; at.advance(kStages)) {
      const BoxSource from = next;
      key += kKeys;
      next = tile_.box_at(key + box * kBoxKeys);
      StageBarriers& stage = (part == 0 ? header_.keys : header_.values)[at.stage];
      std::byte* to = keys(at.stage) + part * kKeysBytes;
      stage.drained.wait(at.parity ^ 1);
      if (part == 0 && leads) header_.gaps[at.stage][box] = from.gap;
      if (from.packed) {
        if (copies) arrived.wait(parity), parity ^= 1;
        const std::byte* page = side.pages.row(from.place);
        PageDecoder<HeadSize, Panels, kBoxWarps>(to + box * kBoxKeys * kPanelBytes)
            .fill(side, page, kWide && !copies ? page : staged);
        fence_proxy_async();
        kBoxWarps == 1 ? __syncwarp()
        : part == 0    ? sync_named<2 * kWarp, 5>()
                       : sync_named<2 * kWarp, 6>();
      }
      request(next);
      if (from.packed || !leads) {
        stage.filled.arrive();
      } else {
        stage.filled.arrive_expecting(kBoxBytes);
        copy_exact(to, box, part == 0 ? args_.keys : args_.values, from.place, from.gap,
                   stage.filled);
      }
    }
  }

  PACKDOT_DEVICE void await_turn() const {
    if (kSliced) return;
    warp_ < 4 ? sync_named<2 * kWarpgroup, 1>() : sync_named<2 * kWarpgroup, 2>();
  }
  PACKDOT_DEVICE void pass_turn() const {
    if (kSliced) return;
    warp_ < 4 ? arrive_named<2 * kWarpgroup, 2>() : arrive_named<2 * kWarpgroup, 1>();
  }

  PACKDOT_DEVICE void load_queries() {
    q_.template load<true>(tile_, 16 * warp_);
    if constexpr (kWide) {
#pragma unroll
      for (int i = 0; i < kSharedQueryCols / 4; ++i) {
        const int row = 16 * warp_ + lane() / 4 + i % 2 * 8, col = i / 2 * 8 + lane() % 4 * 2;
        *reinterpret_cast<uint32_t*>(shared_ + kQueriesAt + QueryPanels::offset(row, col)) =
            q_.steps[i / 4][i % 4];
      }
      fence_proxy_async();
      warp_ < 4 ? sync_named<kWarpgroup, 3>() : sync_named<kWarpgroup, 4>();
    }
#pragma unroll
    for (int step = kSharedQueryCols / 16; step < HeadSize / 16; ++step) pin(q_.steps[step]);
  }

  PACKDOT_DEVICE void await_keys(RingCursor at) const {
    (kSliced ? header_.front : header_.keys[at.stage]).filled.wait(at.parity);
  }

  PACKDOT_DEVICE void start_scores(RingCursor at) {
    multiply_keys<0, kSliced ? kFrontCols : HeadSize>(at.stage);
    if constexpr (kSliced) {
      header_.keys[0].filled.wait(at.parity);
      multiply_keys<kFrontCols, HeadSize>(0);
      wait_for_products<1>();
      header_.front.drained.arrive();
    }
  }

  template <int FirstCol, int EndCol>
  PACKDOT_DEVICE void multiply_keys(int stage) {
    SharedOperand k(keys(stage)), q(shared_ + kQueriesAt + warp_ / 4 * 64 * kPanelBytes);
    if constexpr (kSliced) k.pin(), q.pin();
    begin_products();
#pragma unroll
    for (int step = FirstCol / 16; step < EndCol / 16; ++step) {
      const uint64_t b = k.at(Panels::step_along(step));
      if (step >= kSharedQueryCols / 16) {
        wgmma<Product::F16>(scores_, q_.steps[step], b, step > 0);
      } else if constexpr (kWide) {
        wgmma_f16(scores_, q.at(QueryPanels::step_along(step)), b, step > 0);
      }
    }
    commit_products();
  }

  PACKDOT_DEVICE void start_sums(int stage) {
    const SharedOperand v(values(stage), Panels::kPanelStride);
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      wgmma<Product::F16Transposed>(sums_, weights_[step], v.at(16 * step * kPanelBytes));
    }
    commit_products();
  }

  PACKDOT_DEVICE void finish_sums(int stage) {
    wait_for_products<0>();
    pin(sums_);
    header_.values[stage].drained.arrive();
  }

  /// Waits for a stage's scores, frees their keys, and turns them into weights in place. Returns
  /// whether the sums made so far have to `shrink`.
  template <int LaterProducts>
  PACKDOT_DEVICE bool weigh(int stage, int key, float (&shrink)[2]) {
    const int gap[2] = {header_.gaps[stage][0], header_.gaps[stage][kBoxes - 1]};
    const auto hidden = [&](int box, int half) {
      return max(tile_.hidden_from(key + box * kBoxKeys, q_.seen[half]), 0);
    };
    const bool masks = __any_sync(kAllLanes, gap[0] + gap[1] > 0 || hidden(0, 1) > 0 ||
                                                 (kPacked && hidden(kBoxes - 1, 1) > 0) ||
                                                 key + kKeys > tile_.all_seen_before(q_.seen[0]));
    const bool has_mask = kWide && !kSliced && args_.attention.mask;
    uint64_t allowed[2] = {};
#pragma unroll
    for (int half = 0; half < 2 && has_mask; ++half) {
      const uint64_t bits =
          tile_.template allowed<kBoxKeys>(16 * warp_ + lane() / 4 + 8 * half, key);
      allowed[half] = bits << gap[0] % kBoxKeys >> lane() % 4 * 2;
    }
    wait_for_products<LaterProducts>();
    pin(scores_);
    header_.keys[stage].drained.arrive();
    if (has_mask) {
#pragma unroll
      for (int i = 0; i < kBoxKeys / 2; ++i) {
        if ((allowed[i / 2 % 2] >> (i / 4 * 8 + i % 2) & 1) == 0) scores_[i] = -INFINITY;
      }
    }
    if (masks) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const int box = i / (kBoxKeys / 2), row = i / 4 * 8 % kBoxKeys + i % 2;
        const int first = gap[box] - lane() % 4 * 2;
        const int end = first + tile_.seen_from(key + box * kBoxKeys, q_.seen[i / 2 % 2]);
        if (row < first + hidden(box, i / 2 % 2) || row >= end) scores_[i] = -INFINITY;
      }
    }
    const auto scores_of = [&](int half) {
      return [this, half](int i) -> float& { return scores_[i / 2 * 4 + 2 * half + i % 2]; };
    };
    bool lags = false;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      lags |= softmax_[half].template may_lag<kKeys / 4>(q_.to_log2[half], scores_of(half));
    lags = __any_sync(kAllLanes, lags);
#pragma unroll
    for (int half = 0; half < 2 && lags; ++half)
      shrink[half] = softmax_[half].template catch_up<kKeys / 4>(q_.to_log2[half], scores_of(half));
#pragma unroll
    for (int half = 0; half < 2; ++half)
      softmax_[half].template weigh<kKeys / 4>(q_.to_log2[half], scores_of(half));
    return lags;
  }

  PACKDOT_DEVICE void pack_weights() {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i)
      weights_[i / 4][i % 4] = pack_f16x2(scores_[2 * i], scores_[2 * i + 1]);
    pin(weights_);
    pin(sums_);
  }

  /// Each round starts a stage's scores and the sums of the stage before, and weighs the scores
  /// while those sums run.
  PACKDOT_DEVICE void attend() {
    float shrink[2];
    RingCursor last, at;
    if (warp_ >= 4) pass_turn();
    await_keys(at);
    start_scores(at);
    weigh<0>(0, tile_.first_key, shrink);
    pack_weights();
#pragma unroll 1
    for (int key = tile_.first_key + kKeys; key < tile_.end_key; key += kKeys, last = at) {
      at.advance(kStages);
      await_keys(at);
      await_turn();
      start_scores(at);
      header_.values[last.stage].filled.wait(last.parity);
      start_sums(last.stage);
      pass_turn();
      const bool shrinks = weigh<1>(at.stage, key, shrink);
      pin(scores_);
      // With a wait in each branch, ptxas cannot lift it above the softmax.
      if (shrinks) {
        finish_sums(last.stage);
#pragma unroll
        for (int i = 0; i < kValueCols / 2; ++i) sums_[i] *= shrink[i / 2 % 2];
      } else {
        finish_sums(last.stage);
      }
      pack_weights();
    }
    header_.values[last.stage].filled.wait(last.parity);
    if (warp_ < 4) await_turn();
    start_sums(last.stage);
    wait_for_products<0>();
    pin(sums_);
  }

  PACKDOT_DEVICE void write() const {
    const AttentionResults& out = args_.attention.out;
    const int col = first_value_col() + lane() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = 16 * warp_ + lane() / 4 + 8 * half;
      float largest = softmax_[half].largest, total = reduce_lanes<4>(softmax_[half].total, Sum());
      if (query >= tile_.queries) continue;
      const float shrink = add_sink(tile_.sink_of(query), largest, total);
      const float inverse = total == 0.0F ? 0.0F : shrink * fast_reciprocal(total);
      if (col == 0) tile_.store_lse(query, largest, total);
      with_constant_type(out.y.type, [&](DType type) {
        std::byte* to = out.y.row(tile_.result_row(query)) +
                        (int64_t{tile_.head_of(query)} * HeadSize + col) * size_of(type);
#pragma unroll
        for (int n = 0; n < kValueCols / 8; ++n) {
          const float* own = sums_ + 4 * n + 2 * half;
          store_aligned(to + 8 * n * size_of(type), type,
                        Floats<2>{{own[0] * inverse, own[1] * inverse}});
        }
      });
    }
  }

  const FlashArgs<Args>& args_;
  std::byte* shared_;
  Header& header_;
  TileFor<Args, FlashPlan::kQueries, kKeys> tile_;
  int warp_ = warp_index();

  WarpQueries<HeadSize> q_;
  LaggingSoftmax softmax_[2];
  float scores_[kKeys / 2];
  uint32_t weights_[kKeys / 16][4];
  float sums_[kValueCols / 2];
};

template <int HeadSize, class Args>
__global__ void __launch_bounds__(FlashPlan::kThreads, 1)
    flash(const __grid_constant__ FlashArgs<Args> args) {
  extern __shared__ __align__(1024) std::byte shared[];
  start_next_kernel();
  if (threadIdx.x == 0) prefetch_map(args.keys), prefetch_map(args.values);
  wait_for_previous_kernel();
  FlashBlock<HeadSize, Args>(args, shared).run();
}

}  // namespace

template <class Args>
Kernel<FlashArgs<Args>> flash_kernel(int head_size) {
  if constexpr (!kIsPacked<Args>) {
    if (FlashPlan{head_size}.slices() > 1)
      return make_kernel<FlashArgs<Args>>(head_size == 512 ? flash<512, Args> : flash<576, Args>,
                                          "flash");
  }
  return make_kernel<FlashArgs<Args>>(head_size == 64    ? flash<64, Args>
                                      : head_size == 128 ? flash<128, Args>
                                                         : flash<256, Args>,
                                      "flash");
}

template Kernel<FlashArgs<AttentionArgs>> flash_kernel(int);
template Kernel<FlashArgs<PackedAttentionArgs>> flash_kernel(int);

}  // namespace packdot::cuda
