#include "backends/webgpu/kernel.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/check.h"
#include "core/extent.h"
#include "core/math.h"

namespace packdot::webgpu {
namespace {

/// The fields of View in main.wgsl.
constexpr size_t kViewWords = 4;

int64_t pitch_of(const Tensor& tensor) {
  return tensor.rows > 1 ? tensor.stride * size_of(tensor.type) : 0;
}

Definitions accessor_of(const Tensor& tensor, const Binding& binding) {
  const bool aligned =
      (tensor.offset | pitch_of(tensor)) % kVectorBytes == 0 && tensor.cols % 4 == 0;
  return {{"TYPE", name_of(tensor.type)},   {"SIZE", size_of(tensor.type)},
          {"FLOAT", is_float(tensor.type)}, {"WRITTEN", binding.written},
          {"ATOMIC", binding.atomic},       {"VECTORS", aligned && !binding.written}};
}

}  // namespace

Tensor viewed_as(DType type, const Tensor& tensor) {
  const auto count = [&](int64_t old) { return old * size_of(tensor.type) / size_of(type); };
  return {tensor.memory,        type,         tensor.rows, count(tensor.cols),
          count(tensor.stride), tensor.offset};
}

Kernel::Kernel(std::string_view name, int threads) : name_(name), threads_(threads) {
  define("THREADS", threads);
  pass("zero", 0);
}

Kernel& Kernel::reads(std::string_view name, const Tensor& tensor) {
  return add({name, tensor, false});
}

Kernel& Kernel::writes(std::string_view name, const Tensor& tensor) {
  return add({name, tensor, true});
}

Kernel& Kernel::add(const Operand& operand) {
  const bool present = operand.tensor && extent_of(operand.tensor) > 0;
  if (present) operands_.push_back(operand);
  return define(operand.name, present);
}

Kernel& Kernel::define(std::string_view name, Definition value) {
  definitions_.insert_or_assign(std::string(name), value);
  return *this;
}

Kernel& Kernel::instantiate(std::string_view file, std::string_view name, Definitions definitions) {
  instances_.push_back({file, name, std::move(definitions)});
  return *this;
}

Kernel& Kernel::pass(std::string_view name, float value) {
  scalars_.push_back({name, "f32", std::bit_cast<uint32_t>(value)});
  return *this;
}

std::vector<Binding> Kernel::bindings(const Gpu& gpu) const {
  // Buffers go in the order of their first operands, so that equal calls get equal shaders.
  const auto place = [&](size_t i) {
    const auto same = [&](const Operand& other) {
      return other.tensor.memory == operands_[i].tensor.memory;
    };
    return std::tuple(std::ranges::find_if(operands_, same), operands_[i].tensor.offset, i);
  };
  std::vector<size_t> order(operands_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, place);

  const int64_t most = gpu.limits().binding_bytes;
  std::vector<Binding> all;
  for (const size_t i : order) {
    const auto& [name, tensor, written] = operands_[i];
    const int64_t start = tensor.offset / kBindingAlignment * kBindingAlignment;
    const int64_t end = round_up(tensor.offset + extent_of(tensor), kVectorBytes);
    std::shared_ptr<Memory> memory = gpu.memory_of(tensor, extent_of(tensor));
    const bool buffer_written = std::ranges::any_of(operands_, [&](const Operand& other) {
      return other.written && other.tensor.memory == memory.get();
    });
    const bool joins =
        !all.empty() && all.back().memory == memory &&
        (end - all.back().start <= most || (buffer_written && start < all.back().end));
    if (!joins) all.push_back({std::move(memory), start, end, buffer_written});
    Binding& binding = all.back();
    binding.end = std::max(binding.end, end);
    binding.atomic |= written && size_of(tensor.type) < 4;
    binding.operands.push_back(i);
    check(binding.end - binding.start <= most,
          "{}: {} spans {} bytes, but this WebGPU device binds at most {}", name_, name,
          binding.end - binding.start, most);
  }
  return all;
}

std::vector<uint32_t> Kernel::arguments(const std::vector<Binding>& bindings) const {
  std::vector<uint32_t> words(kViewWords * operands_.size());
  for (const Binding& binding : bindings) {
    for (const size_t i : binding.operands) {
      const Tensor& tensor = operands_[i].tensor;
      std::ranges::copy(
          std::array{tensor.offset - binding.start, pitch_of(tensor), tensor.rows, tensor.cols},
          &words[kViewWords * i]);
    }
  }
  for (const Scalar& scalar : scalars_) words.push_back(scalar.bits);
  return words;
}

std::string Kernel::declarations(const std::vector<Binding>& bindings) const {
  std::string text = "struct Arguments {\n";
  for (const Operand& each : operands_) text += fmt::format("  @align(16) {}: View,\n", each.name);
  for (const Scalar& each : scalars_) text += fmt::format("  {}: {},\n", each.name, each.type);
  text += "}\n";
  for (size_t i = 0; i < bindings.size(); ++i) {
    const Binding& binding = bindings[i];
    const char* const element = binding.atomic ? "atomic<u32>" : binding.written ? "u32" : "vec4u";
    text += fmt::format("@group(0) @binding({}) var<storage, {}> buffer{}: array<{}>;\n", i + 1,
                        binding.written ? "read_write" : "read", i, element);
  }
  return text;
}

const Pipeline& Kernel::pipeline(Gpu& gpu, const std::vector<Binding>& bindings) const {
  // Each tensor's accessors, and the buffer that they use.
  std::vector<std::pair<Instance, size_t>> accessors;
  std::vector<bool> written;
  for (const Binding& binding : bindings) {
    for (const size_t i : binding.operands) {
      accessors.emplace_back(
          Instance{"tensor.wgsl", operands_[i].name, accessor_of(operands_[i].tensor, binding)},
          written.size());
    }
    written.push_back(binding.written);
  }
  std::string key = std::string(name_) + key_of(definitions_) + declarations(bindings);
  // Of the limits, only this one changes after a shader has been compiled.
  key += gpu.limits().keeps_f16_subnormals ? '+' : '-';
  for (const auto& [each, buffer] : accessors) {
    key += fmt::format("{} {} {}", each.name, buffer, key_of(each.definitions));
  }
  for (const Instance& each : instances_) key += key_of(each.definitions);

  return gpu.pipeline(key, written, [&] {
    Definitions all = definitions_;
    all.emplace("SUBGROUPS", gpu.limits().subgroups);
    all.emplace("KEEPS_F16_SUBNORMALS", gpu.limits().keeps_f16_subnormals);
    std::string text = declarations(bindings) + preprocess(std::string(name_) + ".wgsl", all);
    for (const auto& [each, buffer] : accessors) {
      std::string accessor = preprocess(each.file, each.definitions, each.name);
      constexpr std::string_view kBuffer = "BUFFER";
      for (size_t at = 0; (at = accessor.find(kBuffer, at)) != std::string::npos;) {
        accessor.replace(at, kBuffer.size(), fmt::format("buffer{}", buffer));
      }
      text += accessor;
    }
    for (const Instance& each : instances_) {
      text += preprocess(each.file, each.definitions, each.name);
    }
    return text;
  });
}

}  // namespace packdot::webgpu
