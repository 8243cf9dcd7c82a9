#include "backends/webgpu/recorder.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/check.h"
#include "core/extent.h"
#include "core/math.h"

namespace packdot::webgpu {
namespace {

constexpr int64_t kMostGroupsInRow = 65535;
/// More scratch than this would gain little, however large a binding may be.
constexpr int64_t kMostScratchBytes = int64_t{128} << 20;
/// What a thread of an elementwise kernel is taken to cost, with its reads and writes.
constexpr double kThreadFlops = 256;

Tensor bytes_at(const Tensor& tensor, int64_t first, int64_t count) {
  return {tensor.memory, DType::U8, 1, count, count, tensor.offset + first};
}

}  // namespace

Tensor Scratch::take(Gpu& gpu, Slot slot, DType type, int64_t rows, int64_t cols) {
  std::shared_ptr<Memory>& memory = slots_[slot];
  const int64_t bytes = std::max<int64_t>(rows * cols * size_of(type), 1);
  if (memory == nullptr || memory->bytes < bytes) {
    memory = gpu.allocate(static_cast<int64_t>(std::bit_ceil<uint64_t>(bytes)));
  }
  return {memory.get(), type, rows, cols};
}

int64_t Recorder::rows_that_fit(std::initializer_list<Tensor> tensors,
                                int64_t scratch_bytes) const {
  const int64_t room = limits().binding_bytes - 2 * kBindingAlignment;
  int64_t rows = std::min(room, kMostScratchBytes) / std::max<int64_t>(scratch_bytes, 1);
  for (const Tensor& tensor : tensors) {
    if (tensor && extent_of(tensor) > room) {
      rows = std::min(rows, room / (std::max(tensor.stride, tensor.cols) * size_of(tensor.type)));
    }
  }
  return std::max<int64_t>(rows, 1);
}

std::vector<Run> Recorder::runs(int64_t rows, std::initializer_list<Tensor> tensors,
                                int64_t scratch_bytes) const {
  std::vector<Run> all;
  const int64_t count = ceil_div(rows, rows_that_fit(tensors, scratch_bytes));
  for (int64_t i = 0; i < count; ++i) {
    all.push_back({rows * i / count, rows * (i + 1) / count - rows * i / count});
  }
  return all;
}

/// A device may allow as few as 8, so the smallest inputs are copied into one until the rest fit.
std::vector<Binding> Recorder::few_bindings(Kernel& kernel) {
  std::vector<Binding> bindings = kernel.bindings(gpu_);
  const int64_t excess = std::ssize(bindings) - limits().storage_bindings;
  if (excess <= 0) return bindings;

  std::erase_if(bindings, [](const Binding& binding) { return binding.written; });
  std::ranges::stable_sort(bindings, {}, [](const Binding& each) { return each.end - each.start; });
  bindings.resize(std::min<size_t>(bindings.size(), excess + 1));
  int64_t bytes = 0;
  for (const Binding& binding : bindings) bytes += binding.end - binding.start;
  Tensor to = scratch(Scratch::kGathered, DType::U8, 1, bytes);
  for (const Binding& binding : bindings) {
    const int64_t size = std::min(binding.end, binding.memory->bytes) - binding.start;
    copy(to, {.memory = binding.memory.get(), .offset = binding.start}, size);
    for (const size_t i : binding.operands) {
      Tensor& tensor = kernel.operands()[i].tensor;
      tensor.memory = to.memory;
      tensor.offset += to.offset - binding.start;
    }
    to.offset += binding.end - binding.start;
  }
  bindings = kernel.bindings(gpu_);
  check(std::ssize(bindings) <= limits().storage_bindings,
        "{}: its operands take {} bindings, but this WebGPU device has {}", kernel.name(),
        bindings.size(), limits().storage_bindings);
  return bindings;
}

int64_t Recorder::submissions(double flops) const {
  return static_cast<int64_t>(
      std::clamp<double>(std::ceil(flops / limits().submission_flops), 1, INT32_MAX));
}

void Recorder::dispatch(Kernel kernel, int64_t groups, double flops) {
  if (groups == 0) return;
  check(groups <= INT32_MAX, "{}: {} workgroups are too many for WebGPU", kernel.name(), groups);
  const std::vector<Binding> bindings = few_bindings(kernel);
  flops = std::max(flops, kThreadFlops * static_cast<double>(groups * kernel.threads()));
  const int64_t parts = std::min(submissions(flops), groups);
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t first = groups * part / parts;
    const int64_t end = groups * (part + 1) / parts;
    const int64_t height = ceil_div(end - first, kMostGroupsInRow);
    const int64_t width = ceil_div(end - first, height);
    dispatches_.push_back({kernel, bindings, static_cast<uint32_t>(width),
                           static_cast<uint32_t>(height), flops / static_cast<double>(parts)});
    dispatches_.back()
        .kernel.pass("first_group", first)
        .pass("end_group", end)
        .pass("grid_width", width);
  }
}

void Recorder::dispatch_threads(Kernel kernel, int64_t count) {
  check(count <= INT32_MAX, "{}: {} threads are too many for WebGPU", kernel.name(), count);
  const int64_t groups = ceil_div(count, kernel.threads());
  dispatch(std::move(kernel), groups);
}

void Recorder::copy(const Tensor& to, const Tensor& from, int64_t bytes) {
  // Two runs in one buffer may have to share a binding.
  const int64_t step = limits().binding_bytes / 2 - kBindingAlignment;
  const DType unit = (to.offset | from.offset | bytes) % 4 == 0 ? DType::I32 : DType::U8;
  for (int64_t done = 0; done < bytes; done += step) {
    const int64_t count = std::min(step, bytes - done);
    dispatch_threads(Kernel("copy", 256)
                         .reads("x", viewed_as(unit, bytes_at(from, done, count)))
                         .writes("y", viewed_as(unit, bytes_at(to, done, count))),
                     count / size_of(unit));
  }
}

int team_for(int64_t count, int most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(count, 1, most)));
}

}  // namespace packdot::webgpu
