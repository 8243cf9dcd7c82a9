// The platform of a browser. browser.js has the calls that wait, during which JSPI suspends the
// whole stack.
#include <cstdlib>

#include "backends/webgpu/platform.h"
#include "core/check.h"

extern "C" {
char* packdot_gpu_describe();
WGPUDevice packdot_gpu_open(bool baseline);
void packdot_gpu_close(WGPUDevice device);
double packdot_gpu_limit(WGPUDevice device, const char* name);
bool packdot_gpu_has_subgroups(WGPUDevice device);
bool packdot_gpu_is_software(WGPUDevice device);
WGPUComputePipeline packdot_gpu_compile(WGPUDevice device, const char* source,
                                        WGPUPipelineLayout layout);
WGPUBuffer packdot_gpu_create_buffer(WGPUDevice device, double bytes, uint32_t usage);
void packdot_gpu_read(WGPUDevice device, WGPUBuffer buffer, size_t offset, std::byte* to,
                      size_t size);
void packdot_gpu_wait(WGPUDevice device);
char* packdot_gpu_failure(WGPUDevice device);
}

namespace packdot::webgpu {
namespace {

/// A string that JavaScript allocated, or null.
using GivenText = std::unique_ptr<char, decltype([](char* text) { std::free(text); })>;

class Browser final : public Platform {
 public:
  explicit Browser(bool baseline) : device_(packdot_gpu_open(baseline)) {
    check(device_ != nullptr, "cannot use webgpu: the browser gives no device");
    const auto limit = [&](const char* name) {
      return static_cast<int64_t>(packdot_gpu_limit(device_, name));
    };
    limits_ = {.buffer_bytes = limit("maxBufferSize"),
               .binding_bytes = limit("maxStorageBufferBindingSize"),
               .storage_bindings = static_cast<int>(limit("maxStorageBuffersPerShaderStage")),
               .workgroup_bytes = static_cast<int>(limit("maxComputeWorkgroupStorageSize")),
               .subgroups = packdot_gpu_has_subgroups(device_),
               .software = packdot_gpu_is_software(device_)};
  }
  Browser(const Browser&) = delete;
  Browser& operator=(const Browser&) = delete;
  ~Browser() override { packdot_gpu_close(device_); }

  WGPUDevice device() const override { return device_; }
  Limits limits() const override { return limits_; }

  WGPUComputePipeline compile(const std::string& source, WGPUPipelineLayout layout) override {
    const std::string whole = (limits_.subgroups ? "enable subgroups; " : "") + source;
    WGPUComputePipeline pipeline = packdot_gpu_compile(device_, whole.c_str(), layout);
    check_alive();
    return pipeline;
  }

  WGPUBuffer create_buffer(uint64_t bytes, uint32_t usage) override {
    WGPUBuffer buffer = packdot_gpu_create_buffer(device_, static_cast<double>(bytes), usage);
    check_alive();
    return buffer;
  }

  void read(WGPUBuffer buffer, size_t offset, std::span<std::byte> to) override {
    packdot_gpu_read(device_, buffer, offset, to.data(), to.size());
    check_alive();
  }

  void wait() override {
    packdot_gpu_wait(device_);
    check_alive();
  }

  void check_alive() const override {
    if (const GivenText failure{packdot_gpu_failure(device_)}) fail("webgpu: {}", failure.get());
  }

 private:
  WGPUDevice device_;
  Limits limits_;
};

}  // namespace

std::vector<std::string> list_adapters() {
  const GivenText description(packdot_gpu_describe());
  if (!description) return {};
  return {description.get()};
}

/// There is no CPU back end to beat.
bool first_adapter_beats_cpu() { return false; }

/// A browser shows one adapter.
std::unique_ptr<Platform> open_adapter(int /*index*/, bool baseline) {
  return std::make_unique<Browser>(baseline);
}

}  // namespace packdot::webgpu
