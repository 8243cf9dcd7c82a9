#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "packdot/checkpoint.h"

namespace packdot {

/// Finds a checkpoint's tensors for a model, and remembers which were asked for.
class TensorIndex {
 public:
  using Shape = std::vector<int64_t>;

  explicit TensorIndex(const Checkpoint& checkpoint);

  bool has(const std::string& name) const { return by_name_.contains(name); }
  const CheckpointTensor& find(const std::string& name) const;
  /// The extent along one axis of a tensor of this rank, from 1 to 2^20.
  int extent(const std::string& name, size_t rank, size_t axis) const;

  /// Refuses a tensor that is missing, has another shape, or has a type that cannot be read.
  const CheckpointTensor& take(const std::string& name, const Shape& shape);
  /// Reads a vector, whose values must be finite.
  std::vector<float> floats(const std::string& name, int64_t size);
  /// Counts those whose names start so as taken.
  void skip(std::string_view start);
  /// Refuses every tensor that was not taken, since a model that has it is a different one.
  void expect_no_others(std::string_view model) const;

 private:
  const Checkpoint& checkpoint_;
  std::unordered_map<std::string_view, const CheckpointTensor*> by_name_;
  std::unordered_set<std::string> used_;
};

/// Refuses a value that is not finite.
std::vector<float> finite_floats(const CheckpointTensor& tensor);

}  // namespace packdot
