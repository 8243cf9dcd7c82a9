#include "ops/expert_checks.h"

#include <cmath>

#include "ops/op.h"

namespace packdot {
namespace {

void check_chosen(const Operands& operands, const Tensor& experts, int64_t most) {
  operands.require(experts.cols > 0 && experts.cols <= most,
                   "a token must have 1 to {} experts, not {}", most, experts.cols);
}

void check_route(const Operands& operands, const Experts& op, const Route& route) {
  Operands apart = operands.afresh();
  check_operands(apart, route);
  operands.require(same_view(route.x, op.x) && same_view(route.experts, op.experts) &&
                       same_view(route.shares, op.shares) &&
                       !route.norm.weight == !op.norm.weight && route.norm.eps == op.norm.eps,
                   "route must have the op's x, norm, experts and shares");
  operands.require(
      route.weights.rows == op.down.experts() || routed_experts(route) == op.down.experts(),
      "route chooses among {} experts, not {}", routed_experts(route), op.down.experts());
  if (!op.residual) return;
  Operands kept = operands.afresh();
  kept.reads({"residual", &op.residual});
  kept.writes({"experts", &op.experts, kAny, kAny, DType::I32});
  kept.writes({"shares", &op.shares});
}

}  // namespace

void check_operands(Operands& operands, const Route& op) {
  operands.reads({"x", &op.x});
  operands.require(op.x.cols > 0, "x has 0 columns");
  operands.reads({"weights", &op.weights, kAny, op.x.cols, DType::F32});
  operands.contiguous("weights", op.weights);
  const int64_t count = op.weights.rows;
  operands.require(count > 0 && count <= kMaxExperts, "there must be 1 to {} experts, not {}",
                   kMaxExperts, count);
  operands.norm("norm.weight", op.norm, op.x.cols);
  if (op.bias) operands.reads({"bias", &op.bias, 1, count});
  operands.require(op.scoring == Scoring::Softmax || op.scoring == Scoring::Sigmoid,
                   "unknown scoring {}", static_cast<int>(op.scoring));
  if (op.choice_bias) {
    operands.require(op.scoring == Scoring::Sigmoid, "only sigmoid scoring takes a choice_bias");
    operands.reads({"choice_bias", &op.choice_bias, 1, count});
  }
  operands.require(std::isfinite(op.scale), "scale must be finite, not {}", op.scale);
  if (op.expert_scales) operands.reads({"expert_scales", &op.expert_scales, 1, count, DType::F32});
  operands.writes({"experts", &op.experts, op.x.rows, kAny, DType::I32});
  check_chosen(operands, op.experts, std::min<int64_t>(count, kMaxChosenExperts));
  operands.require(chosen_experts(op) > 0, "a token must have an expert besides the shared one");
  operands.writes({"shares", &op.shares, op.x.rows, op.experts.cols, DType::F32});
}

void check_operands(Operands& operands, const Experts& op) {
  const int count = op.down.experts();
  operands.require(count > 0 && op.gate_up.experts() == count,
                   "gate_up and down must be loaded as equally many experts, not {} and {}",
                   op.gate_up.experts(), count);
  operands.require(count <= kMaxExperts, "there must be 1 to {} experts, not {}", kMaxExperts,
                   count);
  operands.require(op.down.uniform(), "down must have one layout");
  operands.require(op.gate_up.rows() / count == 2 * op.down.cols(),
                   "an expert has {} rows in gate_up, which is not twice down's {} columns",
                   op.gate_up.rows() / count, op.down.cols());
  const int64_t tokens = op.x.rows;
  const int64_t outputs = op.down.rows() / count;
  // Every device has read x by the time that it writes y.
  const bool replaces_x = same_view(op.y, op.x);
  Operands input = operands.afresh();
  (replaces_x ? input : operands).reads({"x", &op.x, kAny, op.gate_up.cols()});
  operands.norm("norm.weight", op.norm, op.x.cols);
  operands.reads({"experts", &op.experts, tokens, kAny, DType::I32});
  check_chosen(operands, op.experts, kMaxChosenExperts);
  operands.reads({"shares", &op.shares, tokens, op.experts.cols, DType::F32});
  operands.activation(op.activation);
  if (op.gate_up_bias)
    operands.reads({"gate_up_bias", &op.gate_up_bias, count, 2 * op.down.cols(), DType::F32});
  if (op.down_bias) operands.reads({"down_bias", &op.down_bias, count, outputs, DType::F32});
  if (op.residual) operands.reads({"residual", &op.residual, tokens, outputs});
  operands.writes(
      {.name = "y", .tensor = &op.y, .rows = tokens, .cols = outputs, .in_place = &op.residual});
  if (op.route) check_route(operands, op, *op.route);
}

void check_operands(Operands& operands, const HeadLinear& op) {
  const int heads = op.weights.experts();
  operands.require(heads > 0 && op.weights.uniform(),
                   "weights must be loaded as experts, and have one layout");
  operands.reads({"x", &op.x, kAny, op.weights.cols()});
  operands.require(op.x.rows % heads == 0, "x has {} rows, which is not a multiple of {} heads",
                   op.x.rows, heads);
  operands.writes({"y", &op.y, op.x.rows, op.weights.rows() / heads});
}

}  // namespace packdot
