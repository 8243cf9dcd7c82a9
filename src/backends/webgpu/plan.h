#pragma once

#include <vector>

#include "backends/webgpu/recorder.h"

namespace packdot::webgpu {

/// Holds the arguments of a plan's dispatches. Plans that are submitted once may take turns at it.
struct ArgumentBuffer {
  RawBuffer buffer;
  int64_t bytes = 0;
};

/// Dispatches that are compiled and bound. It keeps their memory alive.
class Plan {
 public:
  Plan(Gpu& gpu, const std::vector<Dispatch>& dispatches, ArgumentBuffer& arguments);

  /// Each is to be a submission of its own. WebGPU lets commands be submitted only once.
  std::vector<Commands> commands() const;

 private:
  struct Step {
    WGPUComputePipeline pipeline;
    Owned<WGPUBindGroup, wgpuBindGroupRelease> group;
    uint32_t width;
    uint32_t height;
  };

  Commands encode(const std::vector<Step>& steps) const;

  Gpu& gpu_;
  std::vector<std::shared_ptr<Memory>> memory_;
  std::vector<std::vector<Step>> submissions_;
};

}  // namespace packdot::webgpu
