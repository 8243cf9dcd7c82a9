#include "calibration/chunk_pass.h"

#include <algorithm>
#include <numeric>

#include "runtime/transfer.h"

namespace packdot::calibration {
namespace {

bool lends_its_cache(const ModelSpec& spec, int layer) {
  return std::ranges::any_of(spec.layer_specs, [&](const LayerSpec& other) {
    const auto* attention = std::get_if<AttentionSpec>(&other.mixer);
    return attention != nullptr && attention->cache_of == layer;
  });
}

}  // namespace

ChunkPass::ChunkPass(const Subject& subject)
    : subject_(subject),
      device_(subject.products.device()),
      starts_(to_device(device_, std::vector{0, static_cast<int32_t>(subject.chunk_length)})),
      no_slot_(to_device(device_, std::vector{-1})) {
  std::vector<int32_t> positions(subject.chunk_length);
  std::iota(positions.begin(), positions.end(), 0);
  positions_ = to_device(device_, positions);
}

void ChunkPass::attend(ProgramBuilder& builder, AttentionCall call) {
  const AttentionSpec& spec = call.spec;
  const int64_t tokens = subject_.chunk_length, width = spec.kv_width();
  const SinglePassCache& cache = cache_.emplace(device_, tokens, spec.kv_heads, spec.head_size);
  if (spec.cache_of >= 0) {
    lender = spec.cache_of;
    borrowed = device_.allocate(DType::F32, tokens, 2 * width);
    call.rope.positions = positions_;
    builder.add(call.rope);
    cache.attend(call.rope.q, borrowed.tensor().slice_cols(0, width),
                 borrowed.tensor().slice_cols(width, width), call.y,
                 {.causal = true, .scale = spec.scale, .window = spec.window, .sinks = call.sinks},
                 builder.ops());
    return;
  }
  attend_in_one_pass(builder, cache, positions_, call);
  if (!lends_its_cache(subject_.spec, call.layer)) return;
  lender = call.layer;
  lent = device_.allocate(DType::F32, tokens, 2 * width);
  builder.add(WeightedSum{call.rope.k, lent.tensor().slice_cols(0, width)});
  builder.add(WeightedSum{call.v, lent.tensor().slice_cols(width, width)});
}

void ChunkPass::add_without_state(ProgramBuilder& builder, auto op, int64_t state_floats) {
  op.query_starts = starts_;
  op.states = states_.emplace_back(device_.allocate(DType::F32, 1, state_floats));
  op.sources = op.targets = no_slot_;
  builder.add(op);
}

void ChunkPass::recur(ProgramBuilder& builder, int /*layer*/, DeltaNet op) {
  add_without_state(builder, op, delta_state_floats(op.b.cols, op.norm.weight.cols));
}

void ChunkPass::convolve(ProgramBuilder& builder, CausalConvolution op) {
  add_without_state(builder, op, op.history() * op.x.cols);
}

}  // namespace packdot::calibration
