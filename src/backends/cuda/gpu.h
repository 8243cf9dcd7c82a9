#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>

#include "backends/cuda/kernels/hopper/resources.h"

namespace packdot::cuda {

/// Throws if a runtime call failed while `doing` something.
void check_cuda(cudaError_t status, std::string_view doing);
/// The same for a call that takes `bytes` of the current device's memory.
void check_memory(cudaError_t status, std::string_view doing, size_t bytes);
/// Of the current device.
std::optional<uint64_t> free_device_memory();

/// Held while a graph is captured. A wait for the whole device, on any thread, would spoil that.
std::mutex& capture_mutex();

/// Waits for every stream of a device, before memory that they may use is given up. Never throws.
void finish_work(int index);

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
  int cluster = 1;  ///< blocks
  /// On Hopper, blocks of up to kHalfSharedBytes can be spread one to a multiprocessor, where each
  /// leaves room for a block of the next kernel.
  bool spread = false;
  bool overlaps = true;  ///< whether it may start while earlier kernels run
  int slices = 1;        ///< copies of the blocks, told apart by blockIdx.y
  /// Weights that it reads only once, and that are therefore the first to leave L2.
  std::span<const std::byte> streamed;
};

/// The product's kernel that PACKDOT_CUDA_SHAPE asks for, to test or time it on any product.
struct PreferredShape {
  static constexpr size_t kMatvec = 8;  ///< the portable shapes come before it, and gemm's after
  static constexpr size_t kFolded = 17;

  size_t index;
  int splits = 0;  ///< of gemm, the pieces of folded_gemm, or which of kByteShapes; 0: the best
};

/// Which of the products that allow int8 activations may have them.
enum class Int8Use : uint8_t { Never, WhereFinerThanCpu, WhereFaster };

struct Variant {
  /// Keeps to what sm_86 has: its kernels, its shared memory for a block and for a multiprocessor,
  /// and launches that do not overlap.
  bool portable = false;
  Int8Use int8 = Int8Use::WhereFinerThanCpu;
};

/// One CUDA device and its own stream.
class Gpu {
 public:
  static constexpr int kTakenByDriver = 1024;  ///< bytes of shared memory, for each block

  Gpu(int index, Variant variant);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  int index() const { return index_; }
  int multiprocessors() const { return multiprocessors_; }
  int most_shared_bytes() const { return most_shared_bytes_; }
  /// How many blocks with this much shared memory fit in a multiprocessor.
  int blocks_with(int shared_bytes) const {
    return (most_shared_bytes_ + kTakenByDriver) / (shared_bytes + kTakenByDriver);
  }
  /// The caller's stream, or else the device's own.
  cudaStream_t stream(void* given = nullptr) const {
    return given != nullptr ? static_cast<cudaStream_t>(given) : stream_;
  }
  /// Whether to use the kernels for sm_90.
  bool hopper() const { return hopper_; }
  /// Whether sums in f32 slow its tensor cores down, as on GeForce cards.
  bool has_slow_float_sums() const { return slow_float_sums_; }
  int l2_bytes() const { return l2_bytes_; }
  Int8Use int8_use() const { return int8_use_; }
  /// On Hopper: how many clusters of `size` run at once, if a multiprocessor holds 1 or 2 blocks.
  /// A cluster lies within one group of multiprocessors, and the groups differ from chip to chip.
  int resident_clusters(int size, int blocks) const {
    return resident_clusters_[blocks - 1][size - 1];
  }
  const std::optional<PreferredShape>& preferred_shape() const { return preferred_shape_; }

  std::shared_ptr<void> allocate(size_t bytes) const;
  /// The same, from a pool. cudaMalloc rounds up to 2 MiB, which is much for a low-bit matrix.
  std::shared_ptr<void> allocate_tightly(size_t bytes) const;
  void upload(void* to, std::span<const std::byte> from, void* on = nullptr) const;
  void download(const void* from, std::span<std::byte> to) const;
  void copy(void* to, const void* from, size_t bytes, void* on) const;
  void synchronize() const;

  /// Queues a kernel that takes the one struct at `args`. This device must be current.
  void launch(const void* kernel, const Grid& grid, const void* args, cudaStream_t stream) const;

 private:
  void configure(const void* kernel) const;
  int count_clusters(int size, int shared_bytes) const;

  int index_;
  Int8Use int8_use_;
  int multiprocessors_ = 0;
  int most_shared_bytes_ = 0;
  int carveout_ = cudaSharedmemCarveoutMaxShared;
  int l2_bytes_ = 0;
  size_t most_streamed_bytes_ = 0;
  bool slow_float_sums_ = false;
  /// Whether a kernel may start while the one before it still runs.
  bool overlaps_launches_ = false;
  bool hopper_ = false;
  std::array<std::array<int, kMostClusterBlocks>, 2> resident_clusters_{};
  bool has_pool_ = false;
  std::optional<PreferredShape> preferred_shape_;
  cudaStream_t stream_ = nullptr;
  mutable int last_shared_bytes_ = 0;
};

}  // namespace packdot::cuda
