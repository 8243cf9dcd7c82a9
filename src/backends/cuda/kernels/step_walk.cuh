// Which keys a warp of a decode step takes. Blocks take rounds of `Keys` in turn, and each of their
// warps a run of 16 in a round. A walk starts its loads before the length is known. They bypass L1,
// since they may come before the wait.
#pragma once

#include "backends/cuda/kernels/ptx.cuh"
#include "backends/cuda/kernels/step.h"

namespace packdot::cuda {

/// Some keys of one page. After the last, `key` is beyond the sequence.
struct Stop {
  int key;
  int page;
};

PACKDOT_DEVICE int entry_of(const StepArgs& args, const Rows& table, int sequence, int key) {
  const auto* pages = reinterpret_cast<const int32_t*>(table.row(sequence));
  return static_cast<unsigned>(key) < args.most_keys ? __ldcg(pages + (key >> args.pool.page_shift))
                                                     : -1;
}

/// Where the window of a sequence starts, in whole runs.
PACKDOT_DEVICE int window_start(const StepArgs& args, int length) {
  return max(length - args.window, 0) & -16;
}

/// For exact pages alone. It looks each one up a run ahead.
template <int Keys>
class RunWalk {
 public:
  PACKDOT_DEVICE RunWalk(const StepArgs& args, int sequence, int rank, int warp)
      : args_(args), sequence_(sequence) {
    go_to(16 * warp < Keys ? rank * Keys + 16 * warp : args.most_keys);
  }

  PACKDOT_DEVICE void start(int length) {
    if (const int moved = window_start(args_, length); moved > 0) go_to(next_.key + moved);
  }

  PACKDOT_DEVICE Stop next_page() const { return {INT32_MAX, -1}; }
  PACKDOT_DEVICE Stop next_run() {
    const Stop stop = next_;
    go_to(stop.key + args_.splits * Keys);
    return stop;
  }

 private:
  PACKDOT_DEVICE void go_to(int key) {
    next_ = {key, entry_of(args_, args_.page_table, sequence_, key)};
  }

  const StepArgs& args_;
  int sequence_;
  Stop next_;
};

/// With compressed pages too, in rounds of 128 keys. A lane looks up one page and one run. A block
/// deals its pages out from its last warp, and if the lanes are enough, all its runs to its first
/// four. On a short cache no warp then has both.
class CompactWalk {
  static constexpr int kPage = kCodedPageTokens, kRound = 2 * kPage;

 public:
  PACKDOT_DEVICE CompactWalk(const StepArgs& args, int sequence, int rank, int warp) : args_(args) {
    const int lane = threadIdx.x % kWarp,
              turn = lane * StepPlan::kWarps + StepPlan::kWarps - 1 - warp;
    pages_ = look_up(sequence, (turn / 2 * args.splits + rank) * kRound + turn % 2 * kPage);
    constexpr int kHalf = StepPlan::kWarps / 2;
    const bool halves = args.most_keys <= kWarp / 2 * kRound * args.splits;
    const int round = halves ? lane / 2 : lane, run = halves ? warp + lane % 2 * kHalf : warp;
    runs_ = look_up(sequence, halves && warp >= kHalf
                                  ? args.most_keys
                                  : (round * args.splits + rank) * kRound + 16 * run);
  }

  PACKDOT_DEVICE void start(int length) {
    pages_.left = __ballot_sync(kAllLanes, pages_.key < length && reads_packed(pages_, length));
    runs_.left = __ballot_sync(kAllLanes, runs_.key < length && !reads_packed(runs_, length));
  }

  PACKDOT_DEVICE Stop next_page() { return pages_.next(pages_.packed); }
  PACKDOT_DEVICE Stop next_run() { return runs_.next(runs_.exact); }

 private:
  struct Entries {
    int key;
    int exact;
    int packed;
    unsigned left;  ///< the lanes that have yet to be visited

    PACKDOT_DEVICE Stop next(int page) {
      const int lane = __ffs(left) - 1;
      left &= left - 1;
      const Stop stop = {__shfl_sync(kAllLanes, key, lane), __shfl_sync(kAllLanes, page, lane)};
      return lane < 0 ? Stop{static_cast<int>(kMostCount), -1} : stop;
    }
  };

  PACKDOT_DEVICE Entries look_up(int sequence, int key) const {
    return {key, entry_of(args_, args_.page_table, sequence, key),
            entry_of(args_, args_.packed.table, sequence, key)};
  }

  PACKDOT_DEVICE bool reads_packed(const Entries& own, int length) const {
    const bool has_exact = own.exact >= 0 && own.exact < args_.pool.pages;
    const bool recent = (length - 1) / kPage - own.key / kPage <= args_.packed.exact_pages;
    return own.packed >= 0 && own.packed < args_.packed.pages && !(has_exact && recent);
  }

  const StepArgs& args_;
  Entries pages_;
  Entries runs_;
};

}  // namespace packdot::cuda
