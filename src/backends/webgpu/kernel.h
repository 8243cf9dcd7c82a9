// A shader with all that specialises it, and its operands.
#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "backends/webgpu/gpu.h"
#include "backends/webgpu/preprocessor.h"

namespace packdot::webgpu {

/// A range of a buffer that a dispatch uses. WebGPU lets no written range overlap another, and no
/// buffer be both written and read-only, so tensors that are neighbours share one.
struct Binding {
  std::shared_ptr<Memory> memory;
  int64_t start = 0;
  int64_t end = 0;
  bool written = false;
  /// Elements below 32 bits are written, which takes atomics, since a word has several owners.
  bool atomic = false;
  std::vector<size_t> operands;
};

/// The same bytes as elements of another type.
Tensor viewed_as(DType type, const Tensor& tensor);

/// Names must outlive it. shaders/main.wgsl says what a shader is given.
class Kernel {
 public:
  struct Operand {
    std::string_view name;
    Tensor tensor;
    bool written;
  };

  Kernel(std::string_view name, int threads);

  /// A shader gets the functions of tensor.wgsl for each tensor, and `#if name` tells whether it is
  /// present.
  Kernel& reads(std::string_view name, const Tensor& tensor);
  Kernel& writes(std::string_view name, const Tensor& tensor);

  /// Each value of a definition is compiled apart.
  Kernel& define(std::string_view name, Definition value);
  /// Adds a file with definitions of its own, as in preprocessor.h.
  Kernel& instantiate(std::string_view file, std::string_view name, Definitions definitions);

  /// A field of `args`.
  Kernel& pass(std::string_view name, float value);
  Kernel& pass(std::string_view name, std::integral auto value) {
    scalars_.push_back({name, "u32", static_cast<uint32_t>(value)});
    return *this;
  }

  std::string_view name() const { return name_; }
  int threads() const { return threads_; }
  std::vector<Operand>& operands() { return operands_; }

  /// Throws if a tensor is too large for one.
  std::vector<Binding> bindings(const Gpu& gpu) const;
  /// The contents of `args`.
  std::vector<uint32_t> arguments(const std::vector<Binding>& bindings) const;
  const Pipeline& pipeline(Gpu& gpu, const std::vector<Binding>& bindings) const;

 private:
  struct Scalar {
    std::string_view name;
    std::string_view type;
    uint32_t bits;
  };
  struct Instance {
    std::string_view file;
    std::string_view name;
    Definitions definitions;
  };

  Kernel& add(const Operand& operand);
  std::string declarations(const std::vector<Binding>& bindings) const;

  std::string_view name_;
  int threads_;
  Definitions definitions_;
  std::vector<Operand> operands_;
  std::vector<Scalar> scalars_;
  std::vector<Instance> instances_;
};

}  // namespace packdot::webgpu
