#pragma once

#include <cstdint>
#include <vector>

#include "packdot/device.h"

namespace packdot {

/// Pages for one sequence that is attended to all at once. Nothing is kept for later tokens, so
/// every layer reuses them.
class SinglePassCache {
 public:
  struct Options {
    bool causal = false;
    float scale = 0;        ///< that of Attention
    float value_scale = 1;  ///< multiplies the values as they are read
    int window = 0;         ///< these two likewise
    Tensor sinks;
    Tensor query_starts;  ///< if q has only some of the tokens, which must not be causal
  };

  SinglePassCache(const Device& device, int64_t tokens, int kv_heads, int head_size);

  /// Leaves only the first `keys` tokens visible.
  void limit(const Device& device, int32_t keys) const;
  /// Stores the tokens from `first` on.
  KvAppend append(const Tensor& k, const Tensor& v, int64_t first = 0) const;
  /// Adds the ops that make y. Without k and v, it reads what was last stored.
  void attend(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& y,
              const Options& options, std::vector<Op>& ops) const;

 private:
  KvPages pages() const;

  int kv_heads_;
  Buffer keys_;
  Buffer values_;
  Buffer counting_;  ///< 0, 1, 2, ...: the slots, and also the page table
  Buffer starts_;
  Buffer length_;
};

}  // namespace packdot
