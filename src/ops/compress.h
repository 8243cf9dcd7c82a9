// KvCompress for back ends that compute in host memory. They share the encoders of formats/kv, so
// their pages are equal byte for byte.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "formats/kv/layout.h"
#include "packdot/ops.h"

namespace packdot {

/// A task is the keys or the values of one head of one page.
class CompressTasks {
 public:
  explicit CompressTasks(const KvCompress& op);

  int64_t count() const { return op_.targets.cols * op_.cache.kv_heads * 2; }
  int64_t page_values() const { return op_.cache.page_tokens * op_.cache.head_size(); }

  /// F16 [1, page_values()], or absent if the task is to be skipped.
  Tensor source(int64_t task) const;
  /// Takes the source, widened.
  void encode(int64_t task, std::span<const float> values) const;

 private:
  /// The row of a pool with one row for each head of a page, or -1 outside its `pages`.
  int64_t row_in(const Tensor& indices, int64_t pages, int64_t task) const;
  int64_t target_row(int64_t task) const;

  const KvCompress& op_;
  std::array<kv::PageLayout, 2> layouts_;  ///< of keys and of values
};

}  // namespace packdot
