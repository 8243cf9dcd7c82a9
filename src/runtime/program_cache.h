#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "packdot/device.h"
#include "runtime/offload.h"

namespace packdot {

/// The most recently used programs of a model, and the one workspace that they share.
template <class Key>
class ProgramCache {
 public:
  /// With a `host`, ops may have matrices that lie there.
  explicit ProgramCache(Device device, size_t capacity = 32, const std::optional<Device>& host = {})
      : device_(std::move(device)), capacity_(capacity) {
    if (host) offload_.emplace(device_, *host);
  }

  /// What the device itself runs of them.
  std::vector<Op> device_ops(std::vector<Op> ops) const {
    return offload_ ? offload_->device_ops(ops) : std::move(ops);
  }

  /// Makes the workspace large enough for `ops`. If it has to grow, every program is forgotten.
  void reserve(std::span<const Op> ops) {
    int64_t needed = 1;
    std::vector<Op> own;
    if (offload_) ops = own = offload_->device_ops(ops);
    for (const Op& op : ops) needed = std::max<int64_t>(needed, device_.workspace_bytes(op));
    if (needed <= workspace_.tensor().cols) return;
    device_.synchronize();
    entries_.clear();
    workspace_ = {};
    workspace_ = device_.allocate(DType::U8, 1, needed);
  }

  /// The program for `key`, recorded from `make_ops()` if need be. It lasts until the next call.
  template <class MakeOps>
  const Program& get(const Key& key, MakeOps make_ops) {
    auto found = std::ranges::find(entries_, key, &Entry::key);
    if (found == entries_.end()) {
      std::vector<Op> ops = make_ops();
      reserve(ops);
      if (entries_.size() == capacity_) entries_.pop_back();
      found = entries_.insert(entries_.end(),
                              {key, offload_ ? offload_->record(ops, workspace_)
                                             : device_.record(std::move(ops), workspace_)});
    }
    std::rotate(entries_.begin(), found, found + 1);
    return entries_.front().program;
  }

 private:
  struct Entry {
    Key key;
    Program program;
  };

  Device device_;
  size_t capacity_;
  std::optional<Offload> offload_;
  Buffer workspace_;
  std::vector<Entry> entries_;  ///< the latest first
};

}  // namespace packdot
