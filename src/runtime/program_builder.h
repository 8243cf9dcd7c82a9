#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "packdot/device.h"
#include "runtime/relay.h"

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
  ProgramBuilder(const Device& device, int64_t most_rows)
      : members_(device.members()), most_rows_(most_rows) {}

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

  /// Contiguous and uninitialised. Only the first program of its kind allocates, for `most_rows` if
  /// that is not 0, and otherwise for the builder's.
  Tensor temporary(int64_t rows, int64_t cols, DType type = DType::F32, int64_t most_rows = 0);

  void add(Op op) { ops().push_back(std::move(op)); }
  std::vector<Op>& ops() { return legs_.back().ops; }

  /// Goes on with another of Device::members. The contiguous tensors that are `carried` and present
  /// become copies there, and no others can be used until it returns.
  void move_to(size_t member, std::initializer_list<Tensor*> carried);

  /// Returns what `add_ops()` adds.
  std::vector<Leg> build_legs(const auto& add_ops) {
    const Scope all(*this);
    legs_.assign(1, {});
    adapters = {};
    add_ops();
    return std::exchange(legs_, std::vector<Leg>(1));
  }
  /// The same for a program that stays on the first member.
  std::vector<Op> build(const auto& add_ops) { return std::move(build_legs(add_ops).front().ops); }

  /// Each row's, as in AddLora, for the products that are added next. Absent if no row has one.
  Tensor adapters;

 private:
  struct Lent {
    size_t member;
    Buffer buffer;
  };

  std::vector<Device> members_;
  int64_t most_rows_;
  std::vector<Lent> buffers_;
  std::vector<size_t> taken_;
  std::vector<Leg> legs_ = std::vector<Leg>(1);
};

}  // namespace packdot
