#include "models/blocks/expert_stack.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"
#include "formats/unpack.h"

namespace packdot {
namespace {

/// From tensors that each stack all experts, to the parts of one expert after another. Where the
/// downs' columns are sorted, the rows that feed them are put in the same order, which costs
/// nothing.
std::vector<PackedMatrix> by_expert(const std::vector<PackedMatrix>& stacked, int experts,
                                    const ColumnOrder& hidden) {
  if (stacked.size() == 1 && !hidden) return stacked;
  std::vector<PackedMatrix> parts;
  for (int64_t e = 0; e < experts; ++e) {
    for (const PackedMatrix& all : stacked) {
      const int64_t rows = all.rows / experts;
      parts.push_back(slice_rows(all, e * rows, rows));
      if (!hidden) continue;
      const int64_t width = std::ssize(*hidden) / experts;
      std::vector<int64_t> order(rows);
      for (int64_t i = 0; i < rows; ++i)
        order[i] = i / width * width + (*hidden)[e * width + i % width];
      parts.back() = gather_rows(parts.back(), order);
    }
  }
  return parts;
}

/// Gates and ups alternate, unless one part has both.
bool have_the_same_layouts(const StoredProjection& a, const StoredProjection& b) {
  const auto layout = [](const StoredProjection& of, size_t i) {
    return layout_of(of.parts[i % of.parts.size()]);
  };
  return layout(a, 0) == layout(b, 0) && layout(a, 1) == layout(b, 1);
}

}  // namespace

StoredExperts::StoredExperts(const WeightLoader& loader, int layer,
                             std::initializer_list<TensorRole> inputs, TensorRole downs,
                             int experts)
    : count(experts), gate_up(loader.read(layer, inputs)), down(loader.read(layer, {downs})) {
  if (!same_order(gate_up.columns.front(), gate_up.columns.back())) {
    warn("{} sort their columns differently, so they are held unpacked",
         fmt::join(gate_up.names, ", "));
    gate_up = loader.read_plain(layer, inputs);
  }
  columns = gate_up.columns.front();
  const ColumnOrder hidden = std::exchange(down.columns.front(), nullptr);
  down_bias = std::exchange(down.bias, {});
  if (!gate_up.bias.empty()) {
    check(!hidden, "{} have biases, which experts with sorted columns cannot have",
          fmt::join(gate_up.names, ", "));
    const int64_t rows = gate_up.parts.front().rows / count;
    gate_up_bias =
        reordered(std::exchange(gate_up.bias, {}),
                  parts_together(0, std::ssize(gate_up.parts), std::vector(count, rows)));
  }
  gate_up.parts = by_expert(gate_up.parts, count, hidden);
  gate_up.columns.assign(gate_up.parts.size(), nullptr);
}

bool StoredExperts::is_like(const StoredExperts& other) const {
  return !columns && !other.columns && down.parts[0].cols == other.down.parts[0].cols &&
         have_the_same_layouts(gate_up, other.gate_up) && have_the_same_layouts(down, other.down);
}

void StoredExperts::append(const StoredExperts& other) {
  count += other.count;
  gate_up.append(other.gate_up);
  down.append(other.down);
}

ExpertStack::ExpertStack(WeightLoader& loader, StoredExperts stored)
    : gate_up_(loader.upload(std::move(stored.gate_up), stored.count).weights),
      down_(loader.upload(std::move(stored.down), stored.count).weights) {
  gate_up_bias_ = loader.upload(stored.gate_up_bias, stored.count);
  down_bias_ = loader.upload(stored.down_bias, stored.count);
  if (stored.columns) columns_ = loader.upload_columns(*stored.columns, stored.count);
}

void ExpertStack::add(ProgramBuilder& builder, Experts op) const {
  op.gate_up = gate_up_;
  op.down = down_;
  op.gate_up_bias = gate_up_bias_;
  op.down_bias = down_bias_;
  columns_.tensor() ? add_sorted(builder, op) : builder.add(std::move(op));
}

/// Each expert needs the token in an order of its own, so each pair becomes a token with one
/// expert.
void ExpertStack::add_sorted(ProgramBuilder& builder, const Experts& op) const {
  const ProgramBuilder::Scope scope(builder);
  const int64_t tokens = op.x.rows, width = op.x.cols, chosen = op.experts.cols;
  const Tensor normed = op.norm.weight ? builder.temporary(tokens, width) : op.x;
  const Tensor by_token = builder.temporary(tokens, chosen * width);
  const Tensor pairs = reshaped(by_token, tokens * chosen);
  if (op.route) builder.add(*op.route);
  if (op.norm.weight) builder.add(RmsNorm{op.x, normed, op.norm});
  builder.add(GatherCols{normed, columns_, pairs, op.experts});
  builder.add(Experts{pairs,
                      op.gate_up,
                      op.down,
                      reshaped(op.experts, pairs.rows),
                      reshaped(op.shares, pairs.rows),
                      pairs,
                      {},
                      {},
                      {},
                      op.activation,
                      op.gate_up_bias,
                      op.down_bias});
  for (int64_t j = 0; j < chosen; ++j) {
    const Tensor own = by_token.slice_cols(j * width, width), sum = j == 0 ? op.residual : op.y;
    builder.add(sum ? WeightedSum{.x = sum, .y = op.y, .z = own} : WeightedSum{own, op.y});
  }
}

}  // namespace packdot
