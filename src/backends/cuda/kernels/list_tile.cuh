#pragma once

#include "backends/cuda/kernels/queries.cuh"

namespace packdot::cuda {

/// Some queries of one token, which share a list. Its keys are those of the listed blocks, one
/// after the other. They are all seen, since `rows_from` leaves out those that are not.
template <int Queries, int Keys>
class ListTile : public QueryTile<Queries, Keys> {
 public:
  PACKDOT_DEVICE explicit ListTile(const ListedAttentionArgs& args)
      : QueryTile<Queries, Keys>(args, {}), lists_(args.lists) {
    const Sequences& all = args.sequences;
    const int group = args.heads_per_kv_head, token_tiles = args.tiles / all.tokens;
    const int token = this->index() / token_tiles, first = this->index() % token_tiles * Queries;
    this->sequence = sequence_of(all.query_starts, all.count, token);
    this->own = all[this->sequence];
    visible_ = this->own.keys_seen_by(token);
    list_ =
        reinterpret_cast<const int32_t*>(lists_.blocks.row(token)) + this->kv_head * lists_.length;
    this->own.first_token = token;
    this->first_query = first;
    this->queries = min(group - first, Queries);
    this->take_share(0, visible_ > 0 ? lists_.length * block_keys() : 0);
  }

  PACKDOT_DEVICE int keys_seen_by(int /*query*/) const { return INT32_MAX; }

  PACKDOT_DEVICE KeyRows rows_from(int key, int most) const {
    if (key >= this->end_key) return {};
    const int64_t first = int64_t{list_[key / block_keys()]} * block_keys() + key % block_keys();
    if (first < 0 || first >= visible_) return {};
    const PagePool& pool = this->args.pool;
    const int position = static_cast<int>(first);
    return pool.rows(this->page_at(position >> pool.page_shift), this->kv_head, position,
                     min(visible_ - position, most));
  }

 private:
  PACKDOT_DEVICE int block_keys() const { return lists_.block_pages << this->args.pool.page_shift; }

  const BlockLists& lists_;
  const int32_t* list_;
  int visible_;
};

}  // namespace packdot::cuda
