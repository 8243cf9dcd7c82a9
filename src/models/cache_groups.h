// A model's cache. Layers with equal needs form a group, which has a pool and page tables of its
// own. Recurrent layers share a pool of states.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "models/layer_split.h"
#include "packdot/language_model.h"
#include "runtime/paged_attention.h"
#include "runtime/state_pool.h"

namespace packdot {

inline constexpr int kDefaultContext = 8192;

/// The groups that a model needs, before any memory is taken.
struct CachePlan {
  struct Group {
    PoolShape shape;
    KvOptions options;  ///< with the layers counted within the group
    size_t member = 0;  ///< of the device
  };
  /// Of a layer, or of a run of its KV heads with equal formats, as many as the group has.
  struct Place {
    size_t group;  ///< 0 for a recurrent layer
    int layer;     ///< within the group, or among the recurrent ones
    int first_head = 0;
  };
  using Places = std::vector<Place>;

  /// Takes options whose defaults are filled in, and refuses those that the device cannot use.
  CachePlan(const ModelSpec& spec, const ModelOptions& options, const Device& device);

  /// Makes all sequences share a budget, which may cut the longest one short and leave fewer of
  /// them a recurrent state. Throws if not even a page fits.
  void fit(size_t budget);
  /// With groups that each lie on one member of the device.
  CachePlan divided(const ModelSpec& spec, const LayerSplit& split) const;
  /// When every pool is full.
  size_t bytes() const;
  /// What the weights are to leave free of a device, for a plan that is not `fit`.
  size_t needed_bytes(const Device& device) const;
  /// The budget with which `fit` leaves a sequence so many tokens.
  size_t budget_for(int64_t tokens) const;
  int64_t longest() const { return groups.front().shape.pages * kPageTokens; }

  std::vector<Group> groups;
  StateShape states;
  std::vector<size_t> state_members;  ///< as StatePool takes them
  std::vector<Places> places;         ///< of each layer
  bool has_mtp;                       ///< the last of them is an MTP head's

 private:
  Places add(int layer, const AttentionSpec& own, const ModelOptions& options);
  Places add(int layer, const DeltaNetSpec& own, const ModelOptions& options);
  Place add_heads(const AttentionSpec& own, int first, int heads, LayerFormats formats,
                  const ModelOptions& options);
  /// Follows the layers, since a slot holds them all.
  void plan_slots(const ModelOptions& options);
  void set_pages(int64_t all, int64_t longest);
};

class CacheGroups {
 public:
  struct Group {
    std::shared_ptr<PagePool> pool;
    PagedAttention attention;
  };

  /// `tokens` is the most in one pass.
  CacheGroups(const Device& device, const CachePlan& plan, int64_t tokens);

  const std::vector<Group>& groups() const { return groups_; }
  /// Null without recurrent layers.
  const std::shared_ptr<StatePool>& states() const { return states_; }
  const CachePlan::Places& places_of(int layer) const { return places_[layer]; }
  bool has_mtp() const { return has_mtp_; }

  /// Whether `tokens` more tokens fill a page that is then compressed, if a sequence ends at `end`.
  bool fills(int64_t end, int64_t tokens) const;
  /// Whether a layer chooses blocks, or keeps an index to choose them by.
  bool selects() const;
  /// Whether a fork can go on from any whole page, which windows and recurrent layers prevent.
  bool forks_anywhere() const;
  /// A fork shares a multiple of this many tokens.
  int64_t fork_step() const;
  size_t bytes_per_token() const;
  size_t bytes_in_use() const;
  int64_t longest() const { return groups_.front().pool->shape().pages * kPageTokens; }
  int sequences() const { return groups_.front().pool->lists(); }

 private:
  std::vector<Group> groups_;
  std::shared_ptr<StatePool> states_;
  std::vector<CachePlan::Places> places_;
  bool has_mtp_;
};

/// One sequence's part of every group. All hold the same tokens.
class SequenceCache {
 public:
  /// `adapter` is as in AdapterChoices. It stays, since the pages hold what that has computed.
  explicit SequenceCache(const CacheGroups& cache, int adapter = 0);
  /// Shares what every group can of the first `tokens` of `other`.
  SequenceCache(const SequenceCache& other, int64_t tokens);

  bool belongs_to(const CacheGroups& cache) const {
    return lists_.front().pool() == cache.groups().front().pool.get();
  }
  int adapter() const { return adapter_; }
  int64_t tokens() const { return lists_.front().tokens(); }
  const PageList& pages(size_t group) const { return lists_[group]; }

  StateList::Slots state_slots() const { return states_ ? states_->slots() : StateList::Slots(); }
  std::span<const int32_t> intermediate_slots() const {
    return states_ ? states_->intermediates() : std::span<const int32_t>();
  }

  /// For a model that looks back at tokens: notes those that it has last grown by, and returns all.
  std::span<const Token> remember(std::span<const Token> latest);

  /// These are as in PageList and StateList. If `grow` fails, cut the sequence back.
  void grow(int64_t count, bool to_fork = false);
  void retire() noexcept;
  void truncate(int64_t tokens) noexcept;

  /// Grows by a token that `keep` can take back at no cost. Returns false if there is no room.
  bool add_draft();
  /// Follows the pass, in place of `retire`: takes back the drafts from `tokens` on.
  void keep(int64_t tokens) noexcept;

  /// Where an MtpHead has the hidden states of the sequence's latest pass.
  struct HiddenRows {
    uint64_t pass = 0;
    int64_t first_position = 0;
    int64_t first_row = 0;
  } hidden_rows;
  /// Some of the same tokens in the cache of a draft model. It is cut along, but not forked.
  std::unique_ptr<SequenceCache> in_draft_model;

 private:
  int adapter_;
  std::deque<PageList> lists_;
  std::optional<StateList> states_;
  std::vector<Token> history_;
};

}  // namespace packdot
