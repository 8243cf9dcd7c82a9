#include "backends/webgpu/gpu.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <fstream>

#include "core/check.h"
#include "core/math.h"
#include "core/sizes.h"

namespace packdot::webgpu {
namespace {

/// Transfers pass through host memory, of which they take about this much at most.
constexpr int64_t kStagingBytes = int64_t{32} << 20;
/// Kernels count bytes in 32 bits.
constexpr int64_t kLargestBinding = int64_t{1} << 31;

/// For other compilers, and to find the line that a driver's message names.
void keep_if_asked(const std::string& shader) {
  const char* const folder = std::getenv("PACKDOT_WEBGPU_SHADERS");
  if (folder == nullptr) return;
  const std::string path = fmt::format("{}/{:x}.wgsl", folder, std::hash<std::string>()(shader));
  std::ofstream file(path);
  check(static_cast<bool>(file << shader << std::flush), "cannot write {}", path);
}

}  // namespace

Gpu::Gpu(std::unique_ptr<Platform> platform, const Limits& limits)
    : platform_(std::move(platform)), limits_(limits), queue_(wgpuDeviceGetQueue(device())) {
  const int64_t most = std::min({limits.binding_bytes, limits.buffer_bytes, kLargestBinding});
  limits_.binding_bytes = most / kBindingAlignment * kBindingAlignment;
}

bool Gpu::alive() const {
  try {
    platform_->check_alive();
  } catch (const Error&) {
    return false;
  }
  return true;
}

RawBuffer Gpu::create(int64_t bytes, uint32_t usage) {
  const std::lock_guard lock(mutex_);
  platform_->check_alive();
  if (bytes > limits_.buffer_bytes) {
    throw OutOfMemory(
        fmt::format("out of memory: {} bytes are more than this WebGPU device's largest buffer, {}",
                    bytes, limits_.buffer_bytes));
  }
  RawBuffer buffer(platform_->create_buffer(bytes, usage));
  platform_->check_alive();
  if (buffer == nullptr) {
    int64_t held = 0;
    for (const auto& entry : allocated_) held += static_cast<const Memory*>(entry.first)->bytes;
    throw OutOfMemory(fmt::format("{}, besides the {} that fit",
                                  shortage(bytes, "the WebGPU device", {}), readable_size(held)));
  }
  return buffer;
}

std::shared_ptr<Memory> Gpu::allocate(int64_t bytes) {
  const uint32_t usage =
      WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst;
  RawBuffer buffer = create(round_up(bytes, kVectorBytes), usage);
  const auto forget = [](const Memory* memory) {
    const std::shared_ptr<Gpu> gpu = memory->gpu;
    const std::lock_guard lock(gpu->mutex_);
    gpu->allocated_.erase(memory);
    delete memory;
  };
  std::shared_ptr<Memory> memory(new Memory{shared_from_this(), std::move(buffer), bytes}, forget);
  const std::lock_guard lock(mutex_);
  allocated_.emplace(memory.get(), memory);
  return memory;
}

std::shared_ptr<Memory> Gpu::constants(const std::string& name,
                                       const std::function<std::vector<std::byte>()>& make) {
  const std::lock_guard lock(mutex_);
  if (std::shared_ptr<Memory> held = constants_[name].lock()) return held;
  const std::vector<std::byte> bytes = make();
  std::shared_ptr<Memory> memory = allocate(std::ssize(bytes));
  write(memory->buffer.get(), 0, bytes);
  constants_[name] = memory;
  return memory;
}

RawBuffer Gpu::allocate_arguments(int64_t bytes) {
  return create(bytes, WGPUBufferUsage_Uniform | WGPUBufferUsage_CopyDst);
}

std::shared_ptr<Memory> Gpu::memory_of(const Tensor& tensor, int64_t bytes) const {
  const std::lock_guard lock(mutex_);
  const auto found = allocated_.find(tensor.memory);
  std::shared_ptr<Memory> memory = found == allocated_.end() ? nullptr : found->second.lock();
  check(memory != nullptr, "a WebGPU device takes only tensors that it has allocated");
  check(tensor.offset >= 0 && tensor.offset + bytes <= memory->bytes,
        "a tensor ends at byte {} of a buffer of {}", tensor.offset + bytes, memory->bytes);
  return memory;
}

void Gpu::write(WGPUBuffer buffer, int64_t offset, std::span<const std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  for (int64_t done = 0; done < std::ssize(bytes); done += kStagingBytes) {
    const int64_t size = std::min(kStagingBytes, std::ssize(bytes) - done);
    if (staged_bytes_ + size > 2 * kStagingBytes) wait();
    platform_->check_alive();
    wgpuQueueWriteBuffer(queue_.get(), buffer, offset + done, &bytes[done], size);
    staged_bytes_ += size;
  }
}

void Gpu::read(WGPUBuffer buffer, int64_t offset, std::span<std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  for (int64_t done = 0; done < std::ssize(bytes); done += kStagingBytes) {
    const int64_t size = std::min(kStagingBytes, std::ssize(bytes) - done);
    const int64_t skipped = offset % 4;
    const int64_t copied = round_up(skipped + size, 4);
    if (copied > readback_bytes_) {
      const auto room = static_cast<int64_t>(std::bit_ceil<uint64_t>(copied));
      readback_ = create(room, WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst);
      readback_bytes_ = room;
    }
    submit(encode([&](WGPUCommandEncoder encoder) {
      wgpuCommandEncoderCopyBufferToBuffer(encoder, buffer, offset + done - skipped,
                                           readback_.get(), 0, copied);
    }));
    platform_->read(readback_.get(), skipped, bytes.subspan(done, size));
    staged_bytes_ = 0;
  }
}

const Pipeline& Gpu::pipeline(const std::string& key, const std::vector<bool>& written,
                              const std::function<std::string()>& source) {
  const std::lock_guard lock(mutex_);
  if (const auto found = pipelines_.find(key); found != pipelines_.end()) return found->second;

  std::vector<WGPUBindGroupLayoutEntry> entries(written.size() + 1);
  for (uint32_t i = 0; i < entries.size(); ++i) {
    entries[i].binding = i;
    entries[i].visibility = WGPUShaderStage_Compute;
    entries[i].buffer.type = i == 0           ? WGPUBufferBindingType_Uniform
                             : written[i - 1] ? WGPUBufferBindingType_Storage
                                              : WGPUBufferBindingType_ReadOnlyStorage;
  }
  const WGPUBindGroupLayoutDescriptor group = {.entryCount = entries.size(),
                                               .entries = entries.data()};
  Pipeline made;
  made.layout.reset(wgpuDeviceCreateBindGroupLayout(device(), &group));
  WGPUBindGroupLayout only = made.layout.get();
  const WGPUPipelineLayoutDescriptor descriptor = {.bindGroupLayoutCount = 1,
                                                   .bindGroupLayouts = &only};
  const Owned<WGPUPipelineLayout, wgpuPipelineLayoutRelease> layout(
      wgpuDeviceCreatePipelineLayout(device(), &descriptor));
  const std::string text = source();
  keep_if_asked(text);
  made.compiled.reset(platform_->compile(text, layout.get()));
  platform_->check_alive();
  return pipelines_.emplace(key, std::move(made)).first->second;
}

Commands Gpu::encode(const std::function<void(WGPUCommandEncoder)>& add) {
  const std::lock_guard lock(mutex_);
  platform_->check_alive();
  const Owned<WGPUCommandEncoder, wgpuCommandEncoderRelease> encoder(
      wgpuDeviceCreateCommandEncoder(device(), nullptr));
  add(encoder.get());
  return Commands(wgpuCommandEncoderFinish(encoder.get(), nullptr));
}

void Gpu::submit(const Commands& commands) {
  const std::lock_guard lock(mutex_);
  // wgpu aborts the process if it is given commands that it has refused.
  platform_->check_alive();
  WGPUCommandBuffer only = commands.get();
  wgpuQueueSubmit(queue_.get(), 1, &only);
}

void Gpu::submit(const std::vector<Commands>& submissions) {
  for (const Commands& commands : submissions) submit(commands);
}

void Gpu::wait() {
  const std::lock_guard lock(mutex_);
  submit(encode([](WGPUCommandEncoder) {}));  // writes wait for a submission
  platform_->wait();
  staged_bytes_ = 0;
}

}  // namespace packdot::webgpu
