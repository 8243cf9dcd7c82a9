#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backends/cuda/gpu.h"
#include "ops/backend.h"

namespace packdot::cuda {

/// Pinned memory for copies on the device's own stream. With pageable memory, the host might wait
/// for all that is queued before them.
class Staging {
 public:
  explicit Staging(const Gpu& gpu) : gpu_(gpu) {}

  /// Whether an upload of this size should be staged. Small ones travel with their command.
  static bool suits(size_t bytes) { return bytes > 64 << 10 && bytes <= 16 << 20; }

  void upload(void* to, std::span<const std::byte> from);
  QueuedDownload queue_download(const void* from, size_t bytes);

 private:
  struct Slot;

  std::shared_ptr<Slot> take(size_t bytes);

  const Gpu& gpu_;
  std::vector<std::shared_ptr<Slot>> slots_;
};

}  // namespace packdot::cuda
