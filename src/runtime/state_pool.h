// The recurrent state of some layers. Unlike pages it cannot be cut, so a sequence goes back to a
// *snapshot*, and computes the rest again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/page_pool.h"

namespace packdot {

struct StateShape {
  int layers = 0;
  int64_t floats = 0;  ///< of one layer and sequence
  int64_t sequences = 1;
  int64_t snapshots = 0;  ///< of all sequences together
  /// Snapshots lie at multiples of this many tokens, where pages can always be cut and shared.
  int64_t step = kPageTokens;
  int64_t convolution_floats = 0;  ///< of a CausalConvolution besides, if there is one
  /// Slots for the states before drafts, which also borrow any others that are free.
  int64_t intermediates = 0;

  int64_t slots() const { return sequences + snapshots + intermediates; }
  size_t slot_bytes() const { return (layers * floats + convolution_floats) * sizeof(float); }
};

class StateList;

/// A slot's number stands for that row of every layer. Each sequence has a slot of its own, and the
/// others hold snapshots, which forks share, or the states before its drafts.
class StatePool {
 public:
  /// `members` has one of Device::members for each layer, or is empty for the first.
  StatePool(const Device& device, const StateShape& shape, std::vector<size_t> members = {});

  const StateShape& shape() const { return shape_; }
  /// As DeltaNet::states.
  Tensor states(int layer) const { return memory_[layer]; }
  Tensor convolution_states() const { return memory_.back(); }
  int64_t free_slots() const { return slots_.unused(); }
  size_t bytes_in_use() const { return (slots_.count() - slots_.unused()) * shape_.slot_bytes(); }

 private:
  friend class StateList;

  /// With memory.
  int32_t take();
  /// Gives up the least useful snapshot if there are no more, unless that is worth `worth` or more.
  /// Returns -1 if there is no room.
  int32_t take_for_snapshot(double worth);
  void release_snapshot(int32_t slot) noexcept;

  std::vector<Device> devices_;
  std::vector<size_t> members_;  ///< of each buffer
  StateShape shape_;
  std::vector<Buffer> memory_;
  PageNumbers slots_;
  int64_t committed_ = 0;
  int64_t snapshots_ = 0;
  std::vector<StateList*> lists_;
};

/// One sequence's state and snapshots. They return to the pool when it is destroyed.
class StateList {
 public:
  /// The sequence's entries in the index operands of a DeltaNet.
  struct Slots {
    int32_t source = -1;
    int32_t target = -1;
    int32_t snapshot = -1;
    int32_t snapshot_tokens = 0;
  };

  explicit StateList(std::shared_ptr<StatePool> pool);
  /// Shares the snapshots among the first `tokens` of `other`, and ends with the last of them.
  StateList(const StateList& other, int64_t tokens);
  StateList(const StateList&) = delete;
  StateList& operator=(const StateList&) = delete;
  ~StateList();

  const Slots& slots() const { return slots_; }
  /// The slots of the state before each draft.
  std::span<const int32_t> intermediates() const { return intermediates_; }

  /// Sets the slots of a pass with `count` more tokens. If that fails, cut the sequence back. If
  /// forks will go on from its end, that is where its snapshot lies.
  void grow(int64_t count, bool to_fork = false);
  /// Adds a token that `keep` can take back: to the pass, or after `retire` as a pass of its own.
  /// If that fails, nothing has changed.
  void add_draft();
  /// Follows the pass.
  void retire() noexcept;
  /// The same, but it also takes back the drafts from `tokens` on, and makes the others final.
  void keep(int64_t tokens) noexcept;
  /// How many tokens a cut to `tokens` keeps.
  int64_t kept_by(int64_t tokens) const noexcept;
  void truncate(int64_t tokens) noexcept;

 private:
  friend class StatePool;

  struct Snapshot {
    int64_t tokens;
    int32_t slot;
  };

  /// The work that it would cost to lose a snapshot, against how far back it lies.
  double worth_of(size_t index) const;
  void plan_snapshot(int64_t end, bool to_fork);
  void drop_snapshots_after(int64_t tokens) noexcept;
  void drop_intermediates() noexcept;

  std::shared_ptr<StatePool> pool_;
  std::vector<Snapshot> snapshots_;  ///< in order
  std::vector<int32_t> intermediates_;
  Slots slots_;
  int64_t tokens_ = 0;
  int64_t pass_start_ = 0;  ///< the tokens of the state in slots_.source
  int64_t prompt_end_ = 0;  ///< of the latest pass with several tokens
};

}  // namespace packdot
