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
  };

  SinglePassCache(const Device& device, int64_t tokens, int kv_heads, int head_size);

  /// Leaves only the first `keys` tokens visible.
  void limit(const Device& device, int32_t keys) const;
  /// Appends the ops that make y. Without k and v, it reads those of the latest call.
  void attend(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& y,
              const Options& options, std::vector<Op>& ops) const;

 private:
  int kv_heads_;
  Buffer keys_;
  Buffer values_;
  Buffer counting_;  ///< 0, 1, 2, ...: the slots, and also the page table
  Buffer starts_;
  Buffer length_;
};

}  // namespace packdot
