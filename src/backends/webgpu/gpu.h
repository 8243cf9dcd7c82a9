// One WebGPU device with its buffers and pipelines. Every back end opened under its name shares it,
// on any thread.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "backends/webgpu/owned.h"
#include "backends/webgpu/platform.h"
#include "core/memory.h"
#include "packdot/tensor.h"

namespace packdot::webgpu {

/// Bindings start at a multiple of this, and end with a whole vector.
inline constexpr int64_t kBindingAlignment = 256;
inline constexpr int64_t kVectorBytes = 16;

class Gpu;

/// A browser would otherwise keep the memory until it collects garbage.
inline void free_buffer(WGPUBuffer buffer) {
  wgpuBufferDestroy(buffer);
  wgpuBufferRelease(buffer);
}
using RawBuffer = Owned<WGPUBuffer, free_buffer>;
using Commands = Owned<WGPUCommandBuffer, wgpuCommandBufferRelease>;

/// What Tensor::memory points to. It is aligned so that a tensor's offset alone decides the
/// tensor's alignment.
struct alignas(kAlignment) Memory {
  std::shared_ptr<Gpu> gpu;
  RawBuffer buffer;
  int64_t bytes;
};

struct Pipeline {
  Owned<WGPUBindGroupLayout, wgpuBindGroupLayoutRelease> layout;
  Owned<WGPUComputePipeline, wgpuComputePipelineRelease> compiled;
};

class Gpu : public std::enable_shared_from_this<Gpu> {
 public:
  /// The limits are no higher than the platform's.
  Gpu(std::unique_ptr<Platform> platform, const Limits& limits);

  WGPUDevice device() const { return platform_->device(); }
  const Limits& limits() const { return limits_; }
  /// Only before any other thread has it.
  void set_keeps_f16_subnormals(bool keeps) { limits_.keeps_f16_subnormals = keeps; }
  /// False from the first fault on.
  bool alive() const;

  std::shared_ptr<Memory> allocate(int64_t bytes);
  /// A table that all who give its name share. `make` is called only if none of them holds it.
  std::shared_ptr<Memory> constants(const std::string& name,
                                    const std::function<std::vector<std::byte>()>& make);
  RawBuffer allocate_arguments(int64_t bytes);
  /// Throws unless the first `bytes` of the tensor lie in memory from `allocate`.
  std::shared_ptr<Memory> memory_of(const Tensor& tensor, int64_t bytes) const;

  /// The offset and the size are multiples of 4.
  void write(WGPUBuffer buffer, int64_t offset, std::span<const std::byte> bytes);
  void read(WGPUBuffer buffer, int64_t offset, std::span<std::byte> bytes);

  /// Binding 0 is the arguments, and the others are storage. `source` is called only for a new key.
  const Pipeline& pipeline(const std::string& key, const std::vector<bool>& written,
                           const std::function<std::string()>& source);

  Commands encode(const std::function<void(WGPUCommandEncoder)>& add);
  void submit(const Commands& commands);
  void submit(const std::vector<Commands>& submissions);
  void wait();

 private:
  RawBuffer create(int64_t bytes, uint32_t usage);

  std::unique_ptr<Platform> platform_;
  Limits limits_;
  Owned<WGPUQueue, wgpuQueueRelease> queue_;

  /// Also held around calls that report through the device, whose error scopes all threads share.
  mutable std::recursive_mutex mutex_;
  std::map<const void*, std::weak_ptr<Memory>> allocated_;
  std::map<std::string, std::weak_ptr<Memory>> constants_;
  std::unordered_map<std::string, Pipeline> pipelines_;
  RawBuffer readback_;
  int64_t readback_bytes_ = 0;
  int64_t staged_bytes_ = 0;  ///< written since the last wait
};

}  // namespace packdot::webgpu
