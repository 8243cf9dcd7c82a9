#include "models/tensor_index.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "io/input_file.h"

namespace packdot {

TensorIndex::TensorIndex(const Checkpoint& checkpoint) : checkpoint_(checkpoint) {
  for (const CheckpointTensor& tensor : checkpoint.tensors) by_name_[tensor.name] = &tensor;
}

const CheckpointTensor& TensorIndex::find(const std::string& name) const {
  const auto found = by_name_.find(name);
  check(found != by_name_.end(), "the model has no tensor {}", name);
  return *found->second;
}

int TensorIndex::extent(const std::string& name, size_t rank, size_t axis) const {
  constexpr int64_t kMostExtent = 1 << 20;
  const Shape& shape = find(name).shape;
  check(shape.size() == rank && shape[axis] >= 1 && shape[axis] <= kMostExtent,
        "tensor {} cannot be [{}]", name, fmt::join(shape, ", "));
  return static_cast<int>(shape[axis]);
}

const CheckpointTensor& TensorIndex::take(const std::string& name, const Shape& shape) {
  const CheckpointTensor& tensor = find(name);
  check(tensor.shape == shape, "tensor {} must be [{}], not [{}]", name, fmt::join(shape, ", "),
        fmt::join(tensor.shape, ", "));
  if (!known_format(tensor.type)) tensor.read();  // throws, naming the type
  used_.insert(name);
  if ((shape.size() == 2 || shape.size() == 3) && name.ends_with(".weight")) {
    // Reading applies the first. The second only serves engines that round activations to FP4.
    const std::string stem = name.substr(0, name.rfind('.'));
    used_.insert({stem + ".scale", stem + ".input_scale"});
  }
  return tensor;
}

std::vector<float> TensorIndex::floats(const std::string& name, int64_t size) {
  return finite_floats(take(name, {size}));
}

std::vector<float> finite_floats(const CheckpointTensor& tensor) {
  std::vector<float> values = dequantize(tensor.read());
  check(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }),
        "tensor {} holds a value that is not finite", tensor.name);
  return values;
}

void TensorIndex::skip(std::string_view start) {
  for (const CheckpointTensor& tensor : checkpoint_.tensors) {
    if (tensor.name.starts_with(start)) used_.insert(tensor.name);
  }
}

void TensorIndex::expect_no_others(std::string_view model) const {
  for (const CheckpointTensor& tensor : checkpoint_.tensors) {
    check(used_.contains(tensor.name), "tensor {} has no place in {}", tensor.name, model);
  }
}

}  // namespace packdot
