#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "packdot/export.h"
#include "packdot/tensor.h"

namespace packdot {

struct MatrixData;

/// Weights resident on a device, in the layout its kernels want. Made by Device::load; copies
/// share the memory.
class PACKDOT_API Matrix {
 public:
  Matrix() = default;
  explicit Matrix(std::shared_ptr<const MatrixData> data) : data_(std::move(data)) {}

  explicit operator bool() const { return data_ != nullptr; }
  int64_t rows() const;  ///< of all its experts together
  int64_t cols() const;
  int experts() const;    ///< as in LoadOptions
  size_t nbytes() const;  ///< device memory held
  /// False if the stacked parts needed different layouts, which rules out Linear::swiglu.
  bool uniform() const;
  /// The activation type that Linear reads fastest, with no loss beyond its own rounding.
  DType preferred_input() const;

  /// U8 [1, nbytes()]: the repacked weights of a uniform matrix, for Device::adopt.
  Tensor memory() const;

  const MatrixData& data() const { return *data_; }

 private:
  std::shared_ptr<const MatrixData> data_;
};

}  // namespace packdot
