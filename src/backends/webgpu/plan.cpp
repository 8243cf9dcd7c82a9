#include "backends/webgpu/plan.h"

#include <bit>

#include "core/math.h"

namespace packdot::webgpu {
namespace {

WGPUBindGroupEntry entry_of(size_t binding, WGPUBuffer buffer, uint64_t start, uint64_t end) {
  return {.binding = static_cast<uint32_t>(binding),
          .buffer = buffer,
          .offset = start,
          .size = end - start};
}

}  // namespace

Plan::Plan(Gpu& gpu, const std::vector<Dispatch>& dispatches, ArgumentBuffer& arguments)
    : gpu_(gpu) {
  std::vector<uint32_t> words;
  std::vector<size_t> starts = {0};
  for (const Dispatch& dispatch : dispatches) {
    const std::vector<uint32_t> own = dispatch.kernel.arguments(dispatch.bindings);
    words.insert(words.end(), own.begin(), own.end());
    words.resize(round_up(std::ssize(words), kBindingAlignment / 4));
    starts.push_back(4 * words.size());
  }
  if (4 * std::ssize(words) > arguments.bytes) {
    const auto bytes = static_cast<int64_t>(std::bit_ceil(4 * words.size()));
    arguments = {gpu.allocate_arguments(bytes), bytes};
  }
  gpu.write(arguments.buffer.get(), 0, std::as_bytes(std::span(words)));

  double room = 0;
  for (size_t i = 0; i < dispatches.size(); ++i) {
    const auto& [kernel, bindings, width, height, flops] = dispatches[i];
    if (flops > room) {
      submissions_.emplace_back();
      room = gpu.limits().submission_flops;
    }
    room -= flops;
    const Pipeline& pipeline = kernel.pipeline(gpu, bindings);
    std::vector entries = {entry_of(0, arguments.buffer.get(), starts[i], starts[i + 1])};
    for (const Binding& each : bindings) {
      entries.push_back(entry_of(entries.size(), each.memory->buffer.get(), each.start, each.end));
      memory_.push_back(each.memory);
    }
    const WGPUBindGroupDescriptor group = {
        .layout = pipeline.layout.get(), .entryCount = entries.size(), .entries = entries.data()};
    Step& step =
        submissions_.back().emplace_back(Step{pipeline.compiled.get(), nullptr, width, height});
    step.group.reset(wgpuDeviceCreateBindGroup(gpu.device(), &group));
  }
}

std::vector<Commands> Plan::commands() const {
  std::vector<Commands> all;
  all.reserve(submissions_.size());
  for (const std::vector<Step>& steps : submissions_) all.push_back(encode(steps));
  return all;
}

Commands Plan::encode(const std::vector<Step>& steps) const {
  return gpu_.encode([&](WGPUCommandEncoder encoder) {
    const Owned<WGPUComputePassEncoder, wgpuComputePassEncoderRelease> pass(
        wgpuCommandEncoderBeginComputePass(encoder, nullptr));
    for (const Step& step : steps) {
      wgpuComputePassEncoderSetPipeline(pass.get(), step.pipeline);
      wgpuComputePassEncoderSetBindGroup(pass.get(), 0, step.group.get(), 0, nullptr);
      wgpuComputePassEncoderDispatchWorkgroups(pass.get(), step.width, step.height, 1);
    }
    wgpuComputePassEncoderEnd(pass.get());
  });
}

}  // namespace packdot::webgpu
