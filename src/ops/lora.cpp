#include "ops/lora.h"

#include <algorithm>
#include <numeric>

namespace packdot {

void check_operands(Operands& operands, const AddLora& op) {
  operands.reads({"x", &op.x});
  operands.require(op.x.cols > 0 && op.x.cols % 8 == 0,
                   "x has {} columns, which is not a multiple of 8", op.x.cols);
  operands.aligned("x", op.x, 16);
  operands.norm("norm.weight", op.norm, op.x.cols);
  if (op.norm.weight) {
    operands.require(op.norm.weight.type == DType::F32, "norm.weight must be f32");
    operands.aligned("norm.weight", op.norm.weight, 16);
  }
  operands.reads({"product", &op.product, op.x.rows});
  const int64_t n = op.product.cols;
  operands.require(n > 0 && (!op.swiglu || n % 2 == 0),
                   "product has {} columns, but needs some, and with swiglu an even number", n);
  operands.activation(op.activation);
  operands.indices("adapters", op.adapters, op.x.rows);

  operands.require(op.parts.size() <= AddLora::kMostParts, "{} parts are more than {}",
                   op.parts.size(), AddLora::kMostParts);
  const auto fits = [&](int64_t part) { return part > 0 && part <= n; };
  operands.require(op.parts.empty() || (std::ranges::all_of(op.parts, fits) &&
                                        std::reduce(op.parts.begin(), op.parts.end()) == n),
                   "parts must be positive, and add up to the product's {} columns", n);
  operands.reads({"b", &op.b});
  operands.require(op.b.cols > 0 && op.b.cols % AddLora::kRankStep == 0,
                   "the rank must be a multiple of {}, not {}", AddLora::kRankStep, op.b.cols);
  operands.whole_rows("b", op.b, n);
  const LoraShape shape(op);
  operands.reads({"a", &op.a, shape.adapters * shape.all_ranks(), op.x.cols, op.b.type});
  for (const auto& [name, factor] : {std::pair("a", &op.a), std::pair("b", &op.b)}) {
    operands.contiguous(name, *factor);
    operands.aligned(name, *factor, 16);
  }

  const int64_t outputs = op.swiglu ? n / 2 : n;
  if (op.residual) operands.reads({"residual", &op.residual, op.x.rows, outputs});
  operands.writes(
      {.name = "y", .tensor = &op.y, .rows = op.x.rows, .cols = outputs, .in_place = &op.residual});
}

LoraShape::LoraShape(const AddLora& op)
    : adapters(op.b.rows / op.product.cols),
      rank(op.b.cols),
      parts(std::max(1, static_cast<int>(op.parts.size()))) {
  ends[0] = op.product.cols;
  std::partial_sum(op.parts.begin(), op.parts.end(), ends.begin());
}

}  // namespace packdot
