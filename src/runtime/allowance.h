#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "core/check.h"
#include "core/sizes.h"

namespace packdot {

/// Keeps a device within DeviceOptions::gpu_memory.
class Allowance {
 public:
  explicit Allowance(uint64_t bytes) : bytes_(bytes) {}

  uint64_t left() const { return bytes_ - *used_; }

  /// Counts `bytes` for as long as what `make` returns lives. That may outlive this, on any thread.
  template <class Make>
  auto spend(uint64_t bytes, Make make) const {
    if (bytes > left()) {
      throw OutOfMemory(fmt::format(
          "out of memory: cannot allocate {} within the GPU's budget of {}, of which {} is left",
          readable_size(bytes), readable_size(bytes_), readable_size(left())));
    }
    auto owner = make();
    *used_ += bytes;
    auto* const pointer = owner.get();
    return decltype(owner)(pointer, [owner, used = used_, bytes](const void*) mutable {
      owner.reset();
      *used -= bytes;
    });
  }

 private:
  uint64_t bytes_;
  std::shared_ptr<std::atomic<uint64_t>> used_ = std::make_shared<std::atomic<uint64_t>>(0);
};

}  // namespace packdot
