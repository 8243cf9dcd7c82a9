#pragma once

#include "models/weight_loader.h"
#include "runtime/program_builder.h"

namespace packdot {

/// The weights of equal experts on the host: each one's gate and up, and each one's down.
struct StoredExperts {
  /// `inputs` are the gates and the ups, or one tensor of both.
  StoredExperts(const WeightLoader& loader, int layer, std::initializer_list<TensorRole> inputs,
                TensorRole downs, int experts);

  /// Whether the other's can be stacked below these.
  bool is_like(const StoredExperts& other) const;
  void append(const StoredExperts& other);

  int count;
  StoredProjection gate_up;
  StoredProjection down;
  ColumnOrder columns;              ///< of the gates and ups
  std::vector<float> gate_up_bias;  ///< these two as in Experts, or empty
  std::vector<float> down_bias;
};

/// The same on a device.
class ExpertStack {
 public:
  ExpertStack(WeightLoader& loader, StoredExperts stored);

  /// Adds the op, which lacks its weights.
  void add(ProgramBuilder& builder, Experts op) const;

 private:
  void add_sorted(ProgramBuilder& builder, const Experts& op) const;

  Matrix gate_up_;
  Matrix down_;
  Buffer columns_;
  Buffer gate_up_bias_;
  Buffer down_bias_;
};

}  // namespace packdot
