// Which keys the queries of a block see when some pages are compressed, and in which pool.
#pragma once

#include "backends/cuda/kernels/queries.cuh"

namespace packdot::cuda {

struct BoxSource {
  int place = 0;               ///< its page · kv_heads + its head
  int gap = kCodedPageTokens;  ///< the rows of an exact page that hold no key
  bool packed = false;
};

/// A page may be old for the later queries of a block and still in the exact window of the earlier
/// ones. So the block's keys are every page that is old for some query, then every page that is
/// recent for some query. The few that are both come twice, and each query skips one of the copies.
template <int Queries, int Keys>
class PackedTile : public QueryTile<Queries, Keys> {
  static constexpr int kPage = kCodedPageTokens;
  static_assert(Keys % kPage == 0);

 public:
  PACKDOT_DEVICE explicit PackedTile(const PackedAttentionArgs& args)
      : QueryTile<Queries, Keys>(args), all_(args) {
    if (this->queries <= 0) return;
    const int keys = this->keys_seen_by(this->queries - 1);
    start_ = this->window_start();
    old_ = old_keys(keys);
    repeated_ = old_ - old_keys(this->keys_seen_by(0));
    this->take_share(start_, keys + repeated_);
  }

  PACKDOT_DEVICE int all_seen_before(int seen) const {
    return repeated_ > 0 ? min(old_ - repeated_, seen) : seen;
  }
  PACKDOT_DEVICE int none_hidden_from(int seen) const {
    return all_.sequences.hidden(seen) + repeated_;
  }
  PACKDOT_DEVICE int seen_from(int key, int seen) const {
    const int old = old_keys(seen);
    return key < old ? kPage : key < old + repeated_ ? 0 : seen + repeated_ - key;
  }
  PACKDOT_DEVICE int hidden_from(int key, int seen) const {
    return all_.sequences.hidden(seen) - position_of(key);
  }

  template <int Count>
  PACKDOT_DEVICE uint64_t allowed(int query, int key) const {
    return QueryTile<Queries, Keys>::template allowed<Count>(query, position_of(key));
  }

  PACKDOT_DEVICE BoxSource box_at(int key) const {
    if (key >= this->end_key) return {};
    const int place = position_of(key) / kPage;
    const int exact = this->page_at(place);
    const int packed = all_.packed.find(this->sequence, this->own.first_entry + place);
    const KeyRows rows = all_.pool.rows(exact, this->kv_head, 0, min(this->end_key - key, kPage));
    if (packed >= 0 && (key < old_ || rows.count == 0)) {
      return {packed * all_.pool.kv_heads + this->kv_head, 0, true};
    }
    return {static_cast<int>(rows.first / kPage), kPage - rows.count};
  }

 private:
  PACKDOT_DEVICE int position_of(int key) const { return key < old_ ? key : key - repeated_; }
  PACKDOT_DEVICE int old_keys(int seen) const {
    return max(((seen - 1) / kPage - all_.exact_pages) * kPage, start_);
  }

  const PackedAttentionArgs& all_;
  int start_ = 0;
  int old_ = 0;
  int repeated_ = 0;
};

template <class Args>
inline constexpr bool kIsPacked = std::is_same_v<Args, PackedAttentionArgs>;

template <class Args, int Queries, int Keys>
using TileFor =
    std::conditional_t<kIsPacked<Args>, PackedTile<Queries, Keys>, QueryTile<Queries, Keys>>;

}  // namespace packdot::cuda
