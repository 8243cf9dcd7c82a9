#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "packdot/device.h"

namespace packdot {

/// The elements of a contiguous tensor, in so many rows.
inline Tensor reshaped(const Tensor& tensor, int64_t rows) {
  if (rows == tensor.rows) return tensor;
  const int64_t cols = tensor.rows * tensor.cols / rows;
  return {tensor.memory, tensor.type, rows, cols, cols, tensor.offset};
}

/// Collects the ops of one program after another, and lends them the memory between ops. Programs
/// run one at a time, so all share it. It must outlive them.
class ProgramBuilder {
 public:
  /// No temporary has more than `most_rows`.
  ProgramBuilder(Device device, int64_t most_rows)
      : device_(std::move(device)), most_rows_(most_rows) {}

  /// Gives back the temporaries that were taken in its lifetime.
  class Scope {
   public:
    explicit Scope(ProgramBuilder& builder) : builder_(builder), taken_(builder.taken_.size()) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { builder_.taken_.resize(taken_); }

   private:
    ProgramBuilder& builder_;
    size_t taken_;
  };

  /// Contiguous and uninitialised. Only the first program of its kind allocates.
  Tensor temporary(int64_t rows, int64_t cols, DType type = DType::F32);

  void add(Op op) { ops_.push_back(std::move(op)); }
  std::vector<Op>& ops() { return ops_; }

  /// Returns the ops that `add_ops()` adds.
  std::vector<Op> build(const auto& add_ops) {
    const Scope all(*this);
    ops_.clear();
    add_ops();
    return std::move(ops_);
  }

 private:
  Device device_;
  int64_t most_rows_;
  std::vector<Buffer> buffers_;
  std::vector<size_t> taken_;
  std::vector<Op> ops_;
};

}  // namespace packdot
