#include "ops/residual_checks.h"

#include <cmath>

namespace packdot {

void check_operands(Operands& operands, const NormAdd& op) {
  const int64_t rows = op.x.rows, cols = op.x.cols;
  operands.reads({"x", &op.x});
  operands.require(cols > 0, "x has 0 columns");
  operands.require(static_cast<bool>(op.norm.weight), "norm.weight is missing");
  operands.norm("norm.weight", op.norm, cols);
  const bool pair = static_cast<bool>(op.z);
  operands.require(
      static_cast<bool>(op.x_norm.weight) == pair && static_cast<bool>(op.z_norm.weight) == pair,
      "z, x_norm and z_norm come together");
  if (pair) operands.reads({"z", &op.z, rows, cols});
  operands.norm("x_norm.weight", op.x_norm, cols);
  operands.norm("z_norm.weight", op.z_norm, cols);
  operands.require(std::isfinite(op.scale), "scale must be finite, not {}", op.scale);
  operands.reads({"residual", &op.residual, rows, cols});
  operands.writes(
      {.name = "y", .tensor = &op.y, .rows = rows, .cols = cols, .in_place = &op.residual});
}

void check_operands(Operands& operands, const MixStreams& op) {
  operands.reads({"x", &op.x});
  operands.reads({"gates", &op.gates, op.x.rows, op.x.cols});
  operands.writes({"y", &op.y, op.x.rows});
  operands.whole_heads("x", op.x, op.y.cols);
}

void check_operands(Operands& operands, const AddToStreams& op) {
  operands.reads({"x", &op.x});
  operands.whole_heads("y", op.y, op.x.cols);
  if (op.gates) operands.reads({"gates", &op.gates, op.x.rows, op.y.cols / op.x.cols});
  if (op.residual) operands.reads({"residual", &op.residual, op.x.rows, op.y.cols});
  operands.require(std::isfinite(op.scale), "scale must be finite, not {}", op.scale);
  operands.writes({.name = "y", .tensor = &op.y, .rows = op.x.rows, .in_place = &op.residual});
}

void check_operands(Operands& operands, const MatchStreams& op) {
  operands.reads({"x", &op.x});
  operands.reads({"z", &op.z, op.x.rows, op.x.cols});
  operands.writes({"y", &op.y, op.x.rows});
  operands.whole_heads("x", op.x, op.y.cols);
}

}  // namespace packdot
