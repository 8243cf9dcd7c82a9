#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ops/harness.h"

namespace packdot {

/// A format with the options that change how it is stored.
struct WeightKind {
  std::string name;
  Format format = Format::F32;
  int group = 32;
  DType scale_type = DType::F16;
  DType zero_type = DType::U8;
  bool default_zeros = false;
  bool transposed = false;
  float multiplier = 1.0F;

  /// `cols`, rounded up to what the format can hold.
  int64_t fit(int64_t cols) const;
  PackedMatrix random(int64_t rows, int64_t cols, uint64_t seed = 1) const;
};

/// Every format, then the variants.
std::vector<WeightKind> weight_kinds();

/// Random values whose size changes every 32 columns, so that a group's scale matters.
Array activations(DType type, int64_t rows, int64_t cols);

enum class Residual : uint8_t { None, Apart, InPlace };

struct LinearCase {
  Array x;
  std::vector<PackedMatrix> parts;
  DType output = DType::F32;
  DType vectors = DType::F32;  ///< of the norm's weight, the bias, the gate and a separate residual
  Placing placing = Placing::Packed;
  bool norm = false;
  bool bias = false;
  bool swiglu = false;
  Residual residual = Residual::None;
  bool gate = false;
  bool exact = false;         ///< no path needs to round these operands, so none may
  int64_t rows_per_call = 0;  ///< splits x among several calls; 0: one call
  bool modulation = false;
  Activations activations = Activations::Fastest;
  int rotation = 0;
  Array signs;
  Activation activation = Activation::Silu;
  bool folded = false;  ///< the weights are to be rounded to int8, with one scale a row
};

inline constexpr Activation kActivations[] = {Activation::Silu, Activation::GeluTanh,
                                              Activation::Clamped};

/// A value, and the error allowed in it.
struct Bounded {
  double value;
  double bound = 0;
};

/// The error allowed in an activation's result.
double activation_bound(Activation activation, Bounded gate, Bounded up);

/// The error allowed in each element of y.
Array linear_bounds(const LinearCase& test, Precision precision);

/// The same for x · weights, a TransposedLinear.
Array transposed_bounds(const Array& x, const PackedMatrix& weights, Precision precision);

void expect_linear(const Device& device, const LinearCase& test);

}  // namespace packdot
