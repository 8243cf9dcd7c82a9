#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_set>

namespace packdot::cuda {

/// Throws if a runtime call failed while `doing` something.
void check_cuda(cudaError_t status, std::string_view doing);

/// Makes a device current, and restores the caller's afterwards.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int index_;
  int previous_ = 0;
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

/// One CUDA device and its own stream.
class Gpu {
 public:
  explicit Gpu(int index);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  int index() const { return index_; }
  int multiprocessors() const { return multiprocessors_; }
  int most_shared_bytes() const { return most_shared_bytes_; }
  cudaStream_t stream() const { return stream_; }
  /// The matmul's block shape that PACKDOT_CUDA_SHAPE asks for, to test or time it on any product.
  std::optional<size_t> preferred_shape() const { return preferred_shape_; }

  std::shared_ptr<void> allocate(size_t bytes) const;
  void upload(void* to, std::span<const std::byte> from) const;
  void download(const void* from, std::span<std::byte> to) const;
  void synchronize() const;

  /// Queues a kernel that takes the one struct at `args`. This device must be current.
  void launch(const void* kernel, const Grid& grid, const void* args, cudaStream_t stream) const;

 private:
  int index_;
  int multiprocessors_ = 0;
  int most_shared_bytes_ = 0;
  /// Whether a kernel may start while the one before it still runs.
  bool overlaps_launches_ = false;
  std::optional<size_t> preferred_shape_;
  cudaStream_t stream_ = nullptr;
  mutable std::unordered_set<const void*> configured_;
};

}  // namespace packdot::cuda
