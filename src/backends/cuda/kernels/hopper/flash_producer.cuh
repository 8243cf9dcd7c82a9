// The warpgroup of flash that fills the ring: by TMA, or by decoding compressed pages.
#pragma once

#include "backends/cuda/kernels/hopper/flash_ring.cuh"
#include "backends/cuda/kernels/hopper/nibble_decoder.cuh"
#include "backends/cuda/kernels/page_decoder.cuh"

namespace packdot::cuda {

template <int HeadSize, class Args>
class FlashProducer {
  using Ring = FlashRing<HeadSize, Args>;
  using Panels = typename Ring::Panels;
  static constexpr int kKeys = Ring::kKeys, kKeysBytes = Ring::kKeysBytes, kStages = Ring::kStages;
  static constexpr int kBoxKeys = FlashPlan::kBoxKeys, kBoxes = Ring::kBoxes;
  static constexpr int kFrontCols = Ring::kFrontCols, kValueCols = Ring::kValueCols;
  static constexpr int kBoxWarps = 2 / kBoxes;
  static_assert(kBoxKeys == kCodedPageTokens);

 public:
  /// `warp` counts those of the warpgroup. Without compressed pages, a thread or two do all.
  static PACKDOT_DEVICE bool has_work(int warp) {
    return kIsPacked<Args> || (warp < (Ring::kSliced ? 2 : 1) && lane() == 0);
  }

  PACKDOT_DEVICE FlashProducer(const FlashArgs<Args>& args, const Ring& ring,
                               const typename Ring::Tile& tile, int warp)
      : args_(args), ring_(ring), tile_(tile), warp_(warp) {}

  PACKDOT_DEVICE void run(FlashCursor& at) const {
    if (tile_.first_key >= tile_.end_key) return;
    if constexpr (kIsPacked<Args>) {
      decode_pages();
    } else if constexpr (Ring::kSliced) {
      copy_slices(warp_ == 0);
    } else {
      if constexpr (kIsPersistent<Args>) {
        if (args_.attention.copies_queries) copy_queries(at.queries);
      }
      copy_pages(at.keys);
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }

  template <int Cols = HeadSize>
  static PACKDOT_DEVICE void copy_exact(std::byte* to, int box, const CUtensorMap& map, int place,
                                        int gap, Barrier& filled, int first_col = 0) {
#pragma unroll
    for (int panel = 0; panel < Cols / kPanelCols; ++panel) {
      copy_box(to + (panel * kKeys + box * kBoxKeys) * kPanelBytes, map,
               first_col + panel * kPanelCols, -gap, place, filled);
    }
  }

  /// The producer is some stages ahead, so they arrive while the tile before this one ends.
  PACKDOT_DEVICE void copy_queries(RingCursor& at) const {
    StageBarriers& barriers = ring_.header().queries;
    barriers.drained.wait(at.parity ^ 1);
    at.advance(1);
    barriers.filled.arrive_expecting(FlashPlan::kQueries * 2 * HeadSize);
#pragma unroll
    for (int col = 0; col < HeadSize; col += kPanelCols) {
      copy_box(ring_.queries() + Ring::QueryPanels::offset(0, col), args_.attention.queries,
               tile_.kv_head * HeadSize + col, tile_.first_query, barriers.filled);
    }
  }

  PACKDOT_DEVICE void copy_pages(RingCursor& at) const {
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
      ring_.header().keys[at.stage].drained.wait(at.parity ^ 1);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) ring_.header().gaps[at.stage][box] = gap[box];
      copy(ring_.keys(at.stage), args_.keys, ring_.header().keys[at.stage].filled);
      ring_.header().values[at.stage].drained.wait(at.parity ^ 1);
      copy(ring_.values(at.stage), args_.values, ring_.header().values[at.stage].filled);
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
        ring_.header().front.drained.wait(parity);
        copy.template operator()<kFrontCols>(ring_.keys(0), 0, ring_.header().front.filled);
        ring_.header().keys[0].drained.wait(parity);
        ring_.header().gaps[0][0] = gap;
        copy.template operator()<HeadSize - kFrontCols>(ring_.keys(0) + kKeys * 2 * kFrontCols,
                                                        kFrontCols, ring_.header().keys[0].filled);
      } else {
        ring_.header().values[0].drained.wait(parity);
        copy.template operator()<kValueCols>(ring_.values(0), Ring::first_value_col(),
                                             ring_.header().values[0].filled);
      }
    }
  }

  // A warp, or two, fill one box of every stage, of the keys or of the values.

  PACKDOT_DEVICE bool of_keys() const { return warp_ < 2; }
  PACKDOT_DEVICE int box() const { return warp_ % kBoxes; }
  PACKDOT_DEVICE const PageSide& side() const {
    return of_keys() ? args_.attention.packed.keys : args_.attention.packed.values;
  }

  /// Each decoder has a loop of its own, so that the quick ones keep what they need in registers.
  PACKDOT_DEVICE void decode_pages() const {
    if (nibble_group(side()) == 64) return decode_nibbles<64>();
    if (nibble_group(side()) == 32) return decode_nibbles<32>();
    const PageReading& reading = side().reading;
    const bool copies = reading.codes != PageCodes::Other && reading.bytes <= Ring::kStagedBytes;
    using Decoder = PageDecoder<HeadSize, Panels, kBoxWarps>;
    const auto readable = [&](int place, const std::byte* staged) -> const std::byte* {
      return HeadSize > 128 && !copies ? side().pages.row(place) : staged;
    };
    if (reading.is_coded()) {
      fill_boxes(copies, reading.bytes, [&](std::byte* to, int place, const std::byte* staged) {
        Decoder(to).fill_coded(reading, readable(place, staged));
      });
    } else {
      fill_boxes(copies, reading.bytes, [&](std::byte* to, int place, const std::byte* staged) {
        Decoder(to).fill_uncoded(side(), side().pages.row(place), readable(place, staged));
      });
    }
  }

  template <int Group>
  PACKDOT_DEVICE void decode_nibbles() const {
    using Decoder = NibbleDecoder<HeadSize, Panels, kBoxWarps, Group>;
    if (side().reading.per_channel) {
      fill_boxes(true, Decoder::kBytes, [](std::byte* to, int, const std::byte* staged) {
        Decoder::from_channels(staged, to);
      });
    } else {
      fill_boxes(true, Decoder::kBytes, [](std::byte* to, int, const std::byte* staged) {
        Decoder::from_tokens(staged, to);
      });
    }
  }

  /// `decode(to, place, staged)` takes a compressed page, which has been `copied` or not. The lanes
  /// look up the boxes of 32 stages at once.
  template <class Decode>
  PACKDOT_DEVICE void fill_boxes(bool copied, int page_bytes, Decode decode) const {
    // Where two pages fit, one arrives while the other is decoded.
    const int slots = 2 * page_bytes <= Ring::kStagedBytes ? 2 : 1;
    const int part = of_keys() ? 0 : 1, index = part * kBoxes + box();
    const int stages = (tile_.end_key - tile_.first_key + kKeys - 1) / kKeys;
    const bool leads = threadIdx.x % (kBoxWarps * kWarp) == 0;
    auto& header = ring_.header();
    const auto staged = [&](RingCursor slot) {
      return ring_.staged(index) + slot.stage * (Ring::kStagedBytes / 2);
    };
    int2 own = {};  // the place, and the gap or -1 if it is compressed
    const auto look_up = [&](int stage) -> int2 {
      if (stage % kWarp == 0) {
        const BoxSource from =
            tile_.box_at(tile_.first_key + (stage + lane()) * kKeys + box() * kBoxKeys);
        own = {from.place, from.packed ? -1 : from.gap};
      }
      return {__shfl_sync(kAllLanes, own.x, stage), __shfl_sync(kAllLanes, own.y, stage)};
    };
    RingCursor at, requested, received;
    const auto request = [&](int2 from) {
      if (from.y >= 0 || !copied) return;
      Barrier& arrived = header.staged[index][requested.stage];
      if (leads) {
        arrived.arrive_expecting(page_bytes);
        copy_bytes(staged(requested), side().pages.row(from.x), page_bytes, arrived);
      }
      requested.advance(slots);
    };

    int2 next = look_up(0);
    request(next);
#pragma unroll 1
    for (int stage = 1; stage <= stages; ++stage, at.advance(kStages)) {
      const auto [place, gap] = next;
      next = look_up(stage);
      if (slots > 1) request(next);
      StageBarriers& barriers = (of_keys() ? header.keys : header.values)[at.stage];
      std::byte* to = ring_.keys(at.stage) + part * kKeysBytes;
      barriers.drained.wait(at.parity ^ 1);
      if (of_keys() && leads) header.gaps[at.stage][box()] = max(gap, 0);
      if (gap < 0) {
        if (copied) header.staged[index][received.stage].wait(received.parity);
        decode(to + box() * kBoxKeys * kPanelBytes, place, staged(received));
        received.advance(slots);
        fence_proxy_async();
        kBoxWarps == 1 ? __syncwarp()
        : of_keys()    ? sync_named<2 * kWarp, 5>()
                       : sync_named<2 * kWarp, 6>();
      }
      if (gap < 0 || !leads) {
        barriers.filled.arrive();
      } else {
        barriers.filled.arrive_expecting(kKeysBytes / kBoxes);
        copy_exact(to, box(), of_keys() ? args_.keys : args_.values, place, gap, barriers.filled);
      }
      if (slots == 1) request(next);
    }
  }

  const FlashArgs<Args>& args_;
  const Ring ring_;
  const typename Ring::Tile& tile_;
  int warp_;
};

}  // namespace packdot::cuda
