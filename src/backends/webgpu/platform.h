// All that differs between wgpu-native and the browser, whose webgpu.h is an older one and which
// waits in another way. native.cpp and browser.cpp each define it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#ifdef __EMSCRIPTEN__
#include <webgpu/webgpu.h>
#else
#include <webgpu.h>
#endif

namespace packdot::webgpu {

/// The defaults are what WebGPU promises of every device.
struct Limits {
  int64_t buffer_bytes = int64_t{256} << 20;
  int64_t binding_bytes = int64_t{128} << 20;
  int storage_bindings = 8;
  int workgroup_bytes = 16384;
  bool subgroups = false;
  bool software = false;  ///< it runs on the CPU, whose compiler is slow for large kernels
  /// A system resets a GPU that one submission keeps for about two seconds. A small integrated one
  /// does this much in under a second.
  double submission_flops = 2e11;
  /// WGSL lets unpack2x16float give zero for them, but most devices do not.
  bool keeps_f16_subnormals = false;
};

/// An open device.
class Platform {
 public:
  virtual ~Platform() = default;

  virtual WGPUDevice device() const = 0;
  virtual Limits limits() const = 0;

  /// The entry point is `main`. The source lacks `enable subgroups`, which only a browser takes.
  virtual WGPUComputePipeline compile(const std::string& source, WGPUPipelineLayout layout) = 0;
  /// Null if there is too little memory.
  virtual WGPUBuffer create_buffer(uint64_t bytes, uint32_t usage) = 0;
  /// Waits for all submitted work, then copies from a buffer that may be mapped for reading.
  virtual void read(WGPUBuffer buffer, size_t offset, std::span<std::byte> to) = 0;
  /// Waits for all submitted work.
  virtual void wait() = 0;
  /// Throws if the device was lost or has refused a call. A browser tells only after a wait.
  virtual void check_alive() const = 0;
};

/// Describes each adapter, the fastest first.
std::vector<std::string> list_adapters();

/// Whether the first is a GPU with memory of its own, or one of Apple's. Other integrated ones read
/// memory no faster than the CPU, which is what bounds decoding.
bool first_adapter_beats_cpu();

/// With `baseline`, it asks for no feature and no limit above the defaults.
std::unique_ptr<Platform> open_adapter(int index, bool baseline);

}  // namespace packdot::webgpu
