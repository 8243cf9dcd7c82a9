#pragma once

#include <cstddef>
#include <map>
#include <memory>

#include "backends/cuda/gpu.h"
#include "packdot/tensor.h"

namespace packdot::cuda {

/// Ranges of addresses that get their memory piece by piece, so that recorded graphs stay valid as
/// a pool grows. A device that cannot map memory allocates all of it at once.
class Reservations {
 public:
  explicit Reservations(const Gpu& gpu) : gpu_(gpu) {}

  std::shared_ptr<void> reserve(size_t bytes);
  /// Takes one row of U8. Does nothing for memory that came from elsewhere.
  void commit(const Tensor& view) const;

 private:
  class Range;

  const Gpu& gpu_;
  std::map<const void*, std::weak_ptr<Range>> ranges_;
};

}  // namespace packdot::cuda
