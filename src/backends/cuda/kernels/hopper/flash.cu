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
#include "backends/cuda/kernels/hopper/flash_producer.cuh"
#include "backends/cuda/kernels/hopper/wgmma.cuh"

namespace packdot::cuda {
namespace {

/// A thread's part in one tile.
template <int HeadSize, class Args>
class FlashConsumer {
  using Ring = FlashRing<HeadSize, Args>;
  using Panels = typename Ring::Panels;
  using QueryPanels = typename Ring::QueryPanels;
  using Relay = Handover<PersistentAttentionArgs::quads(HeadSize)>;
  static constexpr bool kWide = Ring::plan().wide(), kSliced = Ring::kSliced;
  static constexpr int kSharedQueryCols = Ring::plan().shared_query_cols();
  static constexpr int kFrontCols = Ring::kFrontCols, kValueCols = Ring::kValueCols;
  static constexpr int kKeys = Ring::kKeys, kStages = Ring::kStages;
  static constexpr int kBoxKeys = FlashPlan::kBoxKeys, kBoxes = Ring::kBoxes;

 public:
  PACKDOT_DEVICE FlashConsumer(const FlashArgs<Args>& args, const Ring& ring,
                               const typename Ring::Tile& tile, int warp)
      : args_(args), ring_(ring), tile_(tile), warp_(warp) {}

  PACKDOT_DEVICE void run(FlashCursor& at) {
    const bool has_keys = tile_.first_key < tile_.end_key;
    if constexpr (kIsPersistent<Args>) {
      clear_sums();
      if (has_keys && tile_.resumes) resume();
      if (has_keys) args_.attention.copies_queries ? receive_queries(at.queries) : load_queries();
      if (has_keys) attend(at.keys);
      if (tile_.hands_over) return has_keys ? hand_over() : void();
    } else {
      if (has_keys) load_queries();
      clear_sums();
      if (has_keys) attend(at.keys);
    }
    write();
  }

  static PACKDOT_DEVICE void await_turn(int warp) {
    if (kSliced) return;
    warp < 4 ? sync_named<2 * kWarpgroup, 1>() : sync_named<2 * kWarpgroup, 2>();
  }
  static PACKDOT_DEVICE void pass_turn(int warp) {
    if (kSliced) return;
    warp < 4 ? arrive_named<2 * kWarpgroup, 2>() : arrive_named<2 * kWarpgroup, 1>();
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }

  PACKDOT_DEVICE void clear_sums() {
#pragma unroll
    for (int i = 0; i < kValueCols / 2; ++i) sums_[i] = 0.0F;
  }

  /// They are f16 already, and so need no scale. Rows beyond the tile's are never written.
  PACKDOT_DEVICE void receive_queries(RingCursor& at) {
    StageBarriers& barriers = ring_.header().queries;
    const int row = 16 * warp_ + lane() % 16;
    barriers.filled.wait(at.parity);
    at.advance(1);
#pragma unroll
    for (int step = 0; step < HeadSize / 16; ++step)
      load_matrices(q_.steps[step],
                    ring_.queries() + QueryPanels::offset(row, 16 * step + lane() / 16 * 8));
    pin(q_.steps);
    barriers.drained.arrive();
    q_.to_log2[0] = q_.to_log2[1] = fmaxf(args_.attention.scale * kLog2E, FLT_MIN);
    q_.seen[0] = q_.seen[1] = tile_.own.length;
  }

  PACKDOT_DEVICE void load_queries() {
    q_.template load<true>(tile_, 16 * warp_);
    if constexpr (kWide) {
#pragma unroll
      for (int i = 0; i < kSharedQueryCols / 4; ++i) {
        const int row = 16 * warp_ + lane() / 4 + i % 2 * 8, col = i / 2 * 8 + lane() % 4 * 2;
        *reinterpret_cast<uint32_t*>(ring_.queries() + QueryPanels::offset(row, col)) =
            q_.steps[i / 4][i % 4];
      }
      fence_proxy_async();
      warp_ < 4 ? sync_named<kWarpgroup, 3>() : sync_named<kWarpgroup, 4>();
    }
#pragma unroll
    for (int step = kSharedQueryCols / 16; step < HeadSize / 16; ++step) pin(q_.steps[step]);
  }

  PACKDOT_DEVICE void await_keys(RingCursor at) const {
    (kSliced ? ring_.header().front : ring_.header().keys[at.stage]).filled.wait(at.parity);
  }

  PACKDOT_DEVICE void start_scores(RingCursor at) {
    multiply_keys<0, kSliced ? kFrontCols : HeadSize>(at.stage);
    if constexpr (kSliced) {
      ring_.header().keys[0].filled.wait(at.parity);
      multiply_keys<kFrontCols, HeadSize>(0);
      wait_for_products<1>();
      ring_.header().front.drained.arrive();
    }
  }

  template <int FirstCol, int EndCol>
  PACKDOT_DEVICE void multiply_keys(int stage) {
    SharedOperand k(ring_.keys(stage)), q(ring_.queries() + warp_ / 4 * 64 * kPanelBytes);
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
    const SharedOperand v(ring_.values(stage), Panels::kPanelStride);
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
    ring_.header().values[stage].drained.arrive();
  }

  /// Waits for a stage's scores, frees their keys, and turns them into weights in place. Returns
  /// whether the sums made so far have to `shrink`.
  template <int LaterProducts>
  PACKDOT_DEVICE bool weigh(int stage, int key, float (&shrink)[2]) {
    const int gap[2] = {ring_.header().gaps[stage][0], ring_.header().gaps[stage][kBoxes - 1]};
    const bool masks =
        __any_sync(kAllLanes, (gap[0] + gap[1] > 0) | (key < tile_.none_hidden_from(q_.seen[1])) |
                                  (key + kKeys > tile_.all_seen_before(q_.seen[0])));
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
    ring_.header().keys[stage].drained.arrive();
    if (has_mask) {
#pragma unroll
      for (int i = 0; i < kBoxKeys / 2; ++i) {
        if ((allowed[i / 2 % 2] >> (i / 4 * 8 + i % 2) & 1) == 0) scores_[i] = -INFINITY;
      }
    }
    if (masks) {
#pragma unroll
      for (int part = 0; part < 2 * kBoxes; ++part) {
        const int box = part / 2, half = part % 2, start = key + box * kBoxKeys;
        const int skipped = gap[box] - lane() % 4 * 2;
        const int first = skipped + max(tile_.hidden_from(start, q_.seen[half]), 0);
        const int end = skipped + tile_.seen_from(start, q_.seen[half]);
#pragma unroll
        for (int i = 0; i < kBoxKeys / 4; ++i) {
          const int row = i / 2 * 8 + i % 2;
          float& score = scores_[box * kBoxKeys / 2 + i / 2 * 4 + 2 * half + i % 2];
          score = (row < first) | (row >= end) ? -INFINITY : score;
        }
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

  PACKDOT_DEVICE void shrink_sums(const float (&shrink)[2]) {
#pragma unroll
    for (int i = 0; i < kValueCols / 2; ++i) sums_[i] *= shrink[i / 2 % 2];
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
  PACKDOT_DEVICE void attend(RingCursor& at) {
    float shrink[2];
    await_keys(at);
    start_scores(at);
    if (weigh<0>(at.stage, tile_.first_key, shrink) && kIsPersistent<Args>) shrink_sums(shrink);
    pack_weights();
#pragma unroll 1
    for (int key = tile_.first_key + kKeys; key < tile_.end_key; key += kKeys) {
      const RingCursor last = at;
      at.advance(kStages);
      await_keys(at);
      await_turn(warp_);
      start_scores(at);
      ring_.header().values[last.stage].filled.wait(last.parity);
      start_sums(last.stage);
      pass_turn(warp_);
      const bool shrinks = weigh<1>(at.stage, key, shrink);
      pin(scores_);
      // With a wait in each branch, ptxas cannot lift it above the softmax.
      if (shrinks) {
        finish_sums(last.stage);
        shrink_sums(shrink);
      } else {
        finish_sums(last.stage);
      }
      pack_weights();
    }
    ring_.header().values[at.stage].filled.wait(at.parity);
    start_sums(at.stage);
    finish_sums(at.stage);
    at.advance(kStages);
  }

  PACKDOT_DEVICE void hand_over() const {
    const Relay relay(args_.attention, blockIdx.x, warp_);
#pragma unroll
    for (int i = 0; i < HeadSize / 8; ++i)
      relay.put(i, {sums_[4 * i], sums_[4 * i + 1], sums_[4 * i + 2], sums_[4 * i + 3]});
    const auto& [low, high] = softmax_;
    relay.put(HeadSize / 8, {low.largest, low.total, high.largest, high.total});
    relay.publish();
  }

  PACKDOT_DEVICE void resume() {
    const Relay relay(args_.attention, blockIdx.x - 1, warp_);
    relay.await();
#pragma unroll
    for (int i = 0; i < HeadSize / 8; ++i) {
      const auto [x, y, z, w] = relay.get(i);
      sums_[4 * i] = x, sums_[4 * i + 1] = y, sums_[4 * i + 2] = z, sums_[4 * i + 3] = w;
    }
    const float4 both = relay.get(HeadSize / 8);
    softmax_[0] = {both.x, both.y}, softmax_[1] = {both.z, both.w};
  }

  PACKDOT_DEVICE void write() const {
    const Rows& y = args_.attention.out.y;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int place = 16 * warp_ + lane() / 4 + 8 * half, query = min(place, tile_.queries - 1);
      const bool exists = place == query;
      float largest = softmax_[half].largest, total = reduce_lanes<4>(softmax_[half].total, Sum());
      const float shrink = add_sink(tile_.sink_of(query), largest, total);
      const float inverse = total == 0.0F ? 0.0F : shrink * fast_reciprocal(total);
      if (exists && Ring::first_value_col() + lane() % 4 == 0)
        tile_.store_lse(query, largest, total);
      const auto result = [&](int octet, int i) {
        return sums_[4 * octet + 2 * half + i] * inverse;
      };
      with_constant_type(y.type, [&](DType type) {
        std::byte* to =
            y.row(tile_.result_row(query)) +
            (int64_t{tile_.head_of(query)} * HeadSize + Ring::first_value_col()) * size_of(type);
        if (type == DType::F32) {
#pragma unroll
          for (int n = 0; n < kValueCols / 8 && exists; ++n)
            reinterpret_cast<float2*>(to)[4 * n + lane() % 4] = {result(n, 0), result(n, 1)};
          return;
        }
#pragma unroll
        for (int n = 0; n < kValueCols / 8; n += 4) {
          uint32_t pairs[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) pairs[i] = narrow(type, result(n + i, 0), result(n + i, 1));
          transpose_in_quad(pairs[0], pairs[1], pairs[2], pairs[3]);
          if (exists)
            reinterpret_cast<uint4*>(to)[n + lane() % 4] = {pairs[0], pairs[1], pairs[2], pairs[3]};
        }
      });
    }
  }

  const FlashArgs<Args>& args_;
  const Ring ring_;
  const typename Ring::Tile& tile_;
  int warp_;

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

  using Ring = FlashRing<HeadSize, Args>;
  using Producer = FlashProducer<HeadSize, Args>;
  using Consumer = FlashConsumer<HeadSize, Args>;
  const Ring ring(shared);
  const typename Ring::Schedule schedule(args.attention, ring.header().schedule);
  if (schedule.empty()) return;
  if (threadIdx.x == 0) ring.init_barriers();
  publish_barriers();
  const int warp = warp_index();
  FlashCursor at;
  if (warp >= FlashPlan::kWarps) {
    release_registers<kIsPacked<Args> ? 56 : 24>();
    if (!Producer::has_work(warp - FlashPlan::kWarps)) return;
    const Ring own(kIsPacked<Args> ? held(shared) : shared);
    schedule.for_each(
        [&](const auto& tile) { Producer(args, own, tile, warp - FlashPlan::kWarps).run(at); });
  } else {
    claim_registers<kIsPacked<Args> ? 224 : 240>();
    if (warp >= 4) Consumer::pass_turn(warp);
    schedule.for_each([&](const auto& tile) { Consumer(args, ring, tile, warp).run(at); });
    if (warp < 4) Consumer::await_turn(warp);
  }
}

}  // namespace

template <class Args>
Kernel<FlashArgs<Args>> flash_kernel(int head_size) {
  auto* function = head_size == 64 ? flash<64, Args> : flash<128, Args>;
  if constexpr (!kIsPersistent<Args>) {
    if (head_size == 256) function = flash<256, Args>;
  }
  if constexpr (std::is_same_v<Args, AttentionArgs>) {
    if (head_size > 256) function = head_size == 512 ? flash<512, Args> : flash<576, Args>;
  }
  return make_kernel<FlashArgs<Args>>(function, "flash");
}

template Kernel<FlashArgs<AttentionArgs>> flash_kernel(int);
template Kernel<FlashArgs<PackedAttentionArgs>> flash_kernel(int);
template Kernel<FlashArgs<PersistentAttentionArgs>> flash_kernel(int);

}  // namespace packdot::cuda
