// Matrices on the host, and their large products, which Linear computes on a device.
#pragma once

#include <Eigen/Core>
#include <optional>
#include <span>
#include <vector>

#include "packdot/device.h"

namespace packdot::calibration {

/// Activations have a row for each token.
using Floats = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using FloatsRef = Eigen::Ref<Floats>;
using ConstFloatsRef = Eigen::Ref<const Floats>;

Floats floats_of(const PackedMatrix& matrix);
/// A view.
PackedMatrix as_matrix(const Floats& values);

/// These two take whole rows of a Floats, and F32 tensors that are contiguous.
void upload(const Device& device, const Tensor& to, const ConstFloatsRef& from);
void download(const Device& device, const Tensor& from, FloatsRef to);

/// A sum over tokens, and the difference of its two halves, which shows how much of it is chance.
struct Estimate {
  Floats sum;
  Floats difference;
};

struct Moments {
  Floats covariance;  ///< the lower triangle of xᵀx
  Estimate cross;     ///< aᵀx
};

class Products {
 public:
  Products(Device device, int threads);

  const Device& device() const { return device_; }
  int threads() const { return threads_; }

  /// y += factor · x · weightsᵀ in f32, on the CPU.
  void add_exact(FloatsRef y, const ConstFloatsRef& x, const Floats& weights,
                 float factor = 1) const;

  // The others round their operands to 8 bits or more. That is some times faster on a CPU, and
  // over thousands of tokens it adds much less noise than the choice of the text does.

  /// x · weightsᵀ + bias, with the parts stacked, and then perhaps as in SwiGlu.
  Floats multiply(const Floats& x, std::span<const PackedMatrix> parts,
                  std::optional<Activation> gating = {}, const std::vector<float>& bias = {}) const;
  /// `a` may have no columns.
  Moments moments(const Floats& x, const Floats& a) const;
  /// Q8_0 for what is wider.
  PackedMatrix quick(const PackedMatrix& weights) const;

 private:
  /// xᵀx above aᵀx.
  Floats stacked_moments(const ConstFloatsRef& x, const ConstFloatsRef& a) const;

  Device device_;
  Device cpu_;
  int threads_;
};

}  // namespace packdot::calibration
