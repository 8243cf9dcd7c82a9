#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "packdot/checkpoint.h"

namespace packdot {

/// What a model's sequences can choose from. Choice 0 is the checkpoint's own adapters, if it has
/// any, and each later one adds one of the options' to those.
class AdapterChoices {
 public:
  AdapterChoices() = default;
  AdapterChoices(const Checkpoint& checkpoint, const std::vector<Adapter>& optional);

  /// Refuses a name that is neither empty nor an adapter's.
  int choice_named(std::string_view name) const;
  /// As in AddLora::adapters.
  int32_t index_of(int choice) const { return has_own_ ? choice : choice - 1; }

 private:
  bool has_own_ = false;
  std::vector<std::string> names_;
};

/// The updates of all that can be chosen, while the weights load.
class AdapterSet {
 public:
  /// Refuses an adapter for a matrix that is no Linear's.
  AdapterSet(const Checkpoint& checkpoint, const std::vector<Adapter>& optional);

  int size() const { return static_cast<int>(by_index_.size()); }
  /// By AdapterChoices::index_of.
  std::vector<const LowRankUpdate*> updates_of(int index, const std::string& tensor) const;
  /// The ranks of a tensor's updates add up. This is the most that any choice has.
  int64_t rank_of(const std::string& tensor) const;
  /// About what they take on a GPU.
  uint64_t nbytes() const { return nbytes_; }

 private:
  std::vector<std::vector<const Adapter*>> by_index_;
  uint64_t nbytes_ = 0;
};

}  // namespace packdot
