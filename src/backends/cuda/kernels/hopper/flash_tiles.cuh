// Which keys the queries of a flash block see, and in which pool.
#pragma once

#include "backends/cuda/kernels/hopper/attention.h"
#include "backends/cuda/kernels/queries.cuh"

namespace packdot::cuda {

struct ExactTile : QueryTile<FlashPlan::kQueries, FlashPlan::kKeys> {
  PACKDOT_DEVICE explicit ExactTile(const FlashArgs& args) : QueryTile(args.attention) {}

  /// For a query that sees `seen` keys, and all later ones: no mask is needed before this key.
  PACKDOT_DEVICE int all_seen_before(int seen) const { return seen; }
  /// How many keys of the box that starts at `key` such a query sees. It may be out of range.
  PACKDOT_DEVICE int seen_from(int key, int seen) const { return seen - key; }
};

struct BoxSource {
  int place = 0;                  ///< its page · kv_heads + its head
  int gap = FlashPlan::kBoxKeys;  ///< the rows of an exact page that hold no key
  bool packed = false;
};

/// A page may be old for the later queries of a block and still in the exact window of the earlier
/// ones. So the block's keys are every page that is old for some query, then every page that is
/// recent for some query. The few that are both come twice, and each query skips one of the copies.
class PackedTile : public ExactTile {
  static constexpr int kPage = kCodedPageTokens;
  static_assert(kPage == FlashPlan::kBoxKeys);

 public:
  PACKDOT_DEVICE explicit PackedTile(const PackedFlashArgs& args) : ExactTile(args), all_(args) {
    if (queries <= 0) return;
    const int keys = max(keys_seen_by(queries - 1), 0);
    old_ = old_keys(keys);
    repeated_ = old_ - old_keys(keys_seen_by(0));
    take_share(keys + repeated_);
  }

  PACKDOT_DEVICE int all_seen_before(int seen) const {
    return repeated_ > 0 ? min(old_ - repeated_, seen) : seen;
  }
  PACKDOT_DEVICE int seen_from(int key, int seen) const {
    const int old = old_keys(seen);
    return key < old ? kPage : key < old + repeated_ ? 0 : seen + repeated_ - key;
  }

  PACKDOT_DEVICE BoxSource box_at(int key) const {
    if (key >= end_key) return {};
    const int place = (key < old_ ? key : key - repeated_) / kPage;
    const int exact = reinterpret_cast<const int32_t*>(args.page_table.row(sequence))[place];
    const int packed = all_.packed.find(sequence, place);
    const KeyRows rows = args.pool.rows(exact, kv_head, 0, min(end_key - key, kPage));
    if (packed >= 0 && (key < old_ || rows.count == 0)) {
      return {packed * args.pool.kv_heads + kv_head, 0, true};
    }
    return {static_cast<int>(rows.first / kPage), kPage - rows.count};
  }

 private:
  PACKDOT_DEVICE int old_keys(int seen) const {
    return max((seen - 1) / kPage - all_.exact_pages, 0) * kPage;
  }

  const PackedFlashArgs& all_;
  int old_ = 0;
  int repeated_ = 0;
};

}  // namespace packdot::cuda
