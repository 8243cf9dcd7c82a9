// What the producers and consumers of flash share.
#pragma once

#include "backends/cuda/kernels/hopper/flash_schedule.cuh"
#include "backends/cuda/kernels/hopper/panels.cuh"
#include "backends/cuda/kernels/hopper/ptx.cuh"

namespace packdot::cuda {

/// A view of a block's shared memory.
template <int HeadSize, class Args>
class FlashRing {
 public:
  static constexpr FlashPlan plan() { return {HeadSize, kIsPacked<Args>, kIsPersistent<Args>}; }
  static constexpr bool kSliced = plan().slices() > 1;
  static constexpr int kValueCols = plan().value_cols();
  static constexpr int kFrontCols = kSliced ? 256 : 0;  ///< the first half of the keys
  static constexpr int kKeys = plan().keys();
  static constexpr int kBoxes = kKeys / FlashPlan::kBoxKeys;
  static constexpr int kStages = plan().stages();
  static constexpr int kKeysBytes = kKeys * 2 * HeadSize;

  using Schedule = ScheduleFor<Args, kKeys>;
  using Tile = typename Schedule::Tile;
  using Panels = PanelRows<kKeys>;
  using QueryPanels = PanelRows<FlashPlan::kQueries>;

  /// A page's unused rows may hold NaN, which no weight would cancel. A box with fewer keys is
  /// therefore copied from before its first row, where TMA reads zeros, and `gaps` says how many of
  /// those come before the keys.
  struct Header {
    StageBarriers keys[kStages];
    StageBarriers values[kStages];
    StageBarriers front;
    StageBarriers queries;
    Barrier staged[2 * kBoxes][2];
    int gaps[kStages][kBoxes];
    typename Schedule::Shared schedule;
  };
  static_assert(sizeof(Header) <= FlashPlan::kHeaderBytes &&
                plan().shared_bytes() <= kWholeSharedBytes);

  PACKDOT_DEVICE explicit FlashRing(std::byte* shared) : shared_(shared) {}

  PACKDOT_DEVICE void init_barriers() const {
    constexpr int kProducers = kIsPacked<Args> ? 2 * kWarp : 1, kWarps = FlashPlan::kWarps;
    for (StageBarriers& stage : header().keys) stage.init(kProducers, kWarps);
    for (StageBarriers& stage : header().values) stage.init(kProducers, kWarps);
    if constexpr (kSliced) header().front.init(kProducers, kWarps);
    if constexpr (kIsPersistent<Args>) header().queries.init(1, kWarps);
    if constexpr (kIsPacked<Args>) {
      for (auto& both : header().staged) both[0].init(1), both[1].init(1);
    }
  }

  PACKDOT_DEVICE Header& header() const {
    constexpr int kAt = plan().header_at();
    return *reinterpret_cast<Header*>(shared_ + kAt);
  }
  PACKDOT_DEVICE std::byte* keys(int stage) const { return shared_ + stage * 2 * kKeysBytes; }
  PACKDOT_DEVICE std::byte* values(int stage) const { return keys(stage) + kKeysBytes; }
  PACKDOT_DEVICE std::byte* queries() const { return keys(0) + kQueriesAt; }
  /// The room for compressed pages of one box of the keys or values.
  PACKDOT_DEVICE std::byte* staged(int index) const {
    return shared_ + kStagedAt + index * kStagedBytes;
  }

  static PACKDOT_DEVICE int first_value_col() { return kSliced ? blockIdx.y * kValueCols : 0; }

  static constexpr int kStagedBytes = plan().staged_bytes();

 private:
  static constexpr int kQueriesAt = plan().queries_at(), kStagedAt = plan().staged_at();

  std::byte* shared_;
};

/// Where a thread is in the ring, from tile to tile.
struct FlashCursor {
  RingCursor keys;
  RingCursor queries;
};

}  // namespace packdot::cuda
