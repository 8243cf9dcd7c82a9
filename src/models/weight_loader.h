#pragma once

#include <initializer_list>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "families/row_runs.h"
#include "models/tensor_index.h"
#include "packdot/device.h"
#include "packdot/model_spec.h"

namespace packdot {

/// The constant operands of a Linear. The norm and the bias may be absent.
struct Projection {
  Buffer norm;
  float eps = 0;
  Matrix weights;
  Buffer bias;
  int rotation = 0;
  Buffer signs;

  Linear operator()(const Tensor& x, const Tensor& y) const {
    return {.x = x,
            .weights = weights,
            .y = y,
            .norm = {norm, eps},
            .bias = bias,
            .rotation = rotation,
            .signs = signs};
  }
  /// An input that is rotated is rounded only after that.
  DType input_type() const { return rotation > 0 ? DType::F32 : weights.preferred_input(); }
};

/// The same on the host, where a block can still change them.
struct StoredProjection {
  std::vector<float> norm;
  std::vector<PackedMatrix> parts;
  std::vector<float> bias;  ///< of all the parts; empty if none has one
  std::string names;
  bool rotated = false;

  int64_t rows() const;
  /// Stacks another of the same input below.
  void append(const StoredProjection& more);
  /// Replaces the first outputs, as many as the runs have, by those runs. Each gives a part or
  /// more.
  void reorder(const RowRuns& runs);
  std::span<float> bias_of(size_t part);
  /// Multiplies one part's outputs.
  void scale(size_t part, float factor);
};

/// Brings tensors that model_spec has checked to a device, by their roles.
class WeightLoader {
 public:
  WeightLoader(const Checkpoint& checkpoint, const ModelSpec& spec, const Device& device)
      : index_(checkpoint), spec_(spec), device_(device) {}

  const ModelSpec& spec() const { return spec_; }
  const Device& device() const { return device_; }
  /// So far.
  size_t nbytes() const { return nbytes_; }

  /// A whole tensor, whose values must be finite.
  std::vector<float> floats(TensorRole role, int layer = -1) const;
  /// Empty if it has none.
  std::vector<float> bias(TensorRole role, int layer = -1) const;
  StoredProjection read(int layer, std::initializer_list<TensorRole> parts,
                        std::vector<float> norm = {}) const;

  /// Absent for no values.
  Buffer upload(const std::vector<float>& values, int64_t rows = 1);
  /// The parts are released as soon as they are repacked, and mapped pages with them.
  Projection upload(StoredProjection&& given, int experts = 0);

 private:
  TensorIndex index_;
  const ModelSpec& spec_;
  const Device& device_;
  size_t nbytes_ = 0;
  std::map<int64_t, Buffer> signs_;
};

}  // namespace packdot
