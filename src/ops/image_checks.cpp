#include "ops/image_checks.h"

#include <bit>
#include <cmath>

#include "ops/backend.h"
#include "ops/op.h"

namespace packdot {

void check_rotation(Operands& operands, std::string_view name, const Tensor& rotated, int rotation,
                    const Tensor& signs) {
  if (rotation == 0) return operands.require(!signs, "signs need a rotation");
  operands.require(
      rotation > 0 && rotation <= kMaxRotation && std::has_single_bit<unsigned>(rotation),
      "rotation must be 0 or a power of two up to {}, not {}", kMaxRotation, rotation);
  operands.whole_heads(name, rotated, rotation);
  if (signs) operands.reads({"signs", &signs, 1, rotated.cols});
}

void check_prologue(Operands& operands, const Linear& op) {
  if (const Modulation& modulation = op.modulation; modulation.shift || modulation.scale) {
    operands.require(!op.norm.weight, "modulation takes the place of norm");
    operands.reads({"modulation.shift", &modulation.shift, 1, op.x.cols});
    operands.reads({"modulation.scale", &modulation.scale, 1, op.x.cols});
    operands.epsilon(modulation.eps);
  }
  check_rotation(operands, "x", op.x, op.rotation, op.signs);
  if (op.activations == Activations::Fastest || op.activations == Activations::Int8Allowed) return;
  operands.require(op.activations <= Activations::Int8Rows, "unknown activations {}",
                   static_cast<int>(op.activations));
  for (const MatrixSegment& segment : op.weights.data().segments) {
    const Scheme& scheme = scheme_of(segment.layout.scheme);
    operands.require(scheme.offers_activations(),
                     "only q4_zp and q4_zp_t weights offer a choice of activations, not {}",
                     scheme.name);
  }
}

void check_operands(Operands& operands, const WeightedSum& op) {
  operands.reads({"x", &op.x});
  operands.require(op.x.cols > 0, "x has 0 columns");
  if (op.z) operands.reads({"z", &op.z, op.x.rows, op.x.cols});
  operands.require(std::isfinite(op.a) && std::isfinite(op.b),
                   "a and b must be finite, not {} and {}", op.a, op.b);
  operands.writes(
      {.name = "y", .tensor = &op.y, .rows = op.x.rows, .cols = op.x.cols, .in_place = &op.x});
}

void check_operands(Operands& operands, const GroupNormFactors& op) {
  operands.reads({"x", &op.x});
  operands.require(op.x.rows > 0, "x has no pixels");
  operands.whole_heads("x", op.x, op.groups);
  operands.epsilon(op.eps);
  operands.reads({"weight", &op.weight, 1, op.x.cols});
  operands.reads({"bias", &op.bias, 1, op.x.cols});
  operands.writes({"y", &op.y, 2, op.x.cols, DType::F32});
}

void check_operands(Operands& operands, const Convolution& op) {
  const MatrixSegment& first = op.weights.data().segments.front();
  operands.require(
      op.weights.uniform() && scheme_of(first.layout.scheme).dense() && !first.has_row_scales,
      "weights must be f32, f16 or bf16 throughout, without a multiplier");
  operands.reads({"x", &op.x});
  const int64_t channels = op.x.cols;
  operands.require(op.weights.cols() == channels || op.weights.cols() == 9 * channels,
                   "for {} channels, weights must have {} or {} columns, not {}", channels,
                   channels, 9 * channels, op.weights.cols());
  operands.require(op.width > 0 && op.x.rows % op.width == 0,
                   "{} pixels are not whole rows of width {}", op.x.rows, op.width);
  const int64_t pixels = op.x.rows * (op.upsample ? 4 : 1);
  const int64_t outputs = op.weights.rows();
  if (op.factors) operands.reads({"factors", &op.factors, 2, channels, DType::F32});
  if (op.bias) operands.reads({"bias", &op.bias, 1, outputs});
  if (op.residual) operands.reads({"residual", &op.residual, pixels, outputs});
  operands.writes(
      {.name = "y", .tensor = &op.y, .rows = pixels, .cols = outputs, .in_place = &op.residual});
}

void check_operands(Operands& operands, const WideAttention& op) {
  operands.reads({"q", &op.q});
  operands.require(op.q.cols > 0 && op.q.cols <= kMaxWideHeadSize,
                   "the head size must be 1 to {}, not {}", kMaxWideHeadSize, op.q.cols);
  operands.reads({"k", &op.k, kAny, op.q.cols});
  operands.require(op.k.rows > 0, "there are no keys");
  operands.reads({"v", &op.v, op.k.rows, op.k.cols, op.k.type});
  operands.contiguous("k", op.k);
  operands.contiguous("v", op.v);
  operands.writes({"y", &op.y, op.q.rows, op.q.cols});
}

}  // namespace packdot
