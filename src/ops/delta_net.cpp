#include "ops/delta_net.h"

#include "ops/op.h"
#include "ops/operands.h"

namespace packdot {
namespace {

void check_slots(Operands& operands, const auto& op) {
  operands.indices("sources", op.sources, kAny);
  const int64_t sequences = op.sources.cols;
  operands.require(op.y.rows == 0 || sequences > 0, "there are no sequences");
  operands.indices("query_starts", op.query_starts, sequences + 1);
  operands.indices("targets", op.targets, sequences);
  if (op.snapshots || op.snapshot_tokens) {
    operands.indices("snapshots", op.snapshots, sequences);
    operands.indices("snapshot_tokens", op.snapshot_tokens, sequences);
  }
}

}  // namespace

void check_operands(Operands& operands, const DeltaNet& op) {
  operands.require(static_cast<bool>(op.norm.weight), "norm.weight is missing");
  operands.norm("norm.weight", op.norm, kAny);
  const int64_t size = op.norm.weight.cols;
  operands.require(size > 0 && size % 16 == 0 && size <= kMaxDeltaHeadSize,
                   "the head size must be a multiple of 16 up to {}, not {}", kMaxDeltaHeadSize,
                   size);
  operands.reads({"z", &op.z});
  operands.whole_heads("z", op.z, size);
  const int64_t tokens = op.z.rows;
  const int64_t heads = op.z.cols / size;
  operands.require(heads <= kMostHeads, "there may be {} heads, not {}", kMostHeads, heads);
  operands.reads({"qkv", &op.qkv, tokens});
  const int64_t keys = op.qkv.cols - op.z.cols;
  operands.require(keys > 0 && keys % (2 * size) == 0 && heads % (keys / (2 * size)) == 0,
                   "qkv has {} columns, which are not {} value heads of {} after two sets of key "
                   "heads that divide them",
                   op.qkv.cols, heads, size);
  operands.require(op.head_order == HeadOrder::Grouped || op.head_order == HeadOrder::Tiled,
                   "unknown head order {}", static_cast<int>(op.head_order));
  operands.reads({"b", &op.b, tokens, heads});
  operands.reads({"a", &op.a, tokens, heads});
  operands.reads({"taps", &op.taps, DeltaNet::kTaps, op.qkv.cols, DType::F32});
  operands.reads({"rates", &op.rates, 1, heads, DType::F32});
  operands.reads({"a_bias", &op.a_bias, 1, heads, DType::F32});

  check_slots(operands, op);
  if (op.intermediates)
    operands.reads({"intermediates", &op.intermediates, kAny, op.sources.cols, DType::I32});
  operands.writes({"states", &op.states, kAny, delta_state_floats(heads, size), DType::F32});
  operands.contiguous("states", op.states);
  operands.aligned("states", op.states, 16);
  operands.writes({"y", &op.y, tokens, op.z.cols});
}

void check_operands(Operands& operands, const CausalConvolution& op) {
  constexpr int kMostHistory = 1024;
  const int64_t rows = op.x.rows, cols = op.x.cols;
  operands.reads({"x", &op.x});
  operands.require(cols > 0, "x has 0 columns");
  operands.reads({"taps", &op.taps, kAny, cols, DType::F32});
  operands.require(op.taps.rows >= 2 && op.dilation > 0 && op.history() <= kMostHistory,
                   "{} taps at a dilation of {} must reach back 1 to {} tokens", op.taps.rows,
                   op.dilation, kMostHistory);
  operands.reads({"residual", &op.residual, rows, cols});
  check_slots(operands, op);
  operands.writes({"states", &op.states, kAny, op.history() * cols, DType::F32});
  operands.writes(
      {.name = "y", .tensor = &op.y, .rows = rows, .cols = cols, .in_place = &op.residual});
}

}  // namespace packdot
