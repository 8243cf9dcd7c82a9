#include "models/blocks/experts.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

#include "formats/unpack.h"
#include "runtime/transfer.h"

namespace packdot {
namespace {

/// From tensors that each stack all experts, to the parts of one expert after another.
StoredProjection by_expert(StoredProjection stacked, int experts) {
  if (stacked.parts.size() == 1) return stacked;
  std::vector<PackedMatrix> parts;
  for (int64_t e = 0; e < experts; ++e) {
    for (const PackedMatrix& all : stacked.parts) {
      parts.push_back(slice_rows(all, e * (all.rows / experts), all.rows / experts));
    }
  }
  stacked.parts = std::move(parts);
  return stacked;
}

/// Whether one can be stacked below the others as one more expert.
bool is_alike(const StoredProjection& one, const StoredProjection& others) {
  for (size_t i = 0; i < std::max(one.parts.size(), others.parts.size()); ++i) {
    const PackedMatrix& own = one.parts[std::min(i, one.parts.size() - 1)];
    if (layout_of(own) != layout_of(others.parts[std::min(i, others.parts.size() - 1)]))
      return false;
  }
  return true;
}

}  // namespace

ExpertsBlock::ExpertsBlock(WeightLoader& loader, int layer, const ExpertsSpec& spec,
                           int64_t most_tokens)
    : spec_(spec), scale_(loader.spec().residual_scale) {
  using enum TensorRole;
  std::vector<float> router = loader.floats(Router, layer);
  std::vector<float> norm = loader.floats(loader.spec().feed_forward_norm, layer);
  StoredProjection gate_up = spec.fused
                                 ? loader.read(layer, {ExpertGatesAndUps}, std::move(norm))
                                 : loader.read(layer, {ExpertGates, ExpertUps}, std::move(norm));
  StoredProjection down = loader.read(layer, {ExpertDowns});
  StoredProjection shared_gate_up;
  int stacked = spec.count;
  if (spec.shared_width > 0) {
    std::ranges::copy(loader.floats(SharedRouter, layer), std::back_inserter(router));
    shared_gate_up = loader.read(layer, {SharedGate, SharedUp});
    StoredProjection shared_down = loader.read(layer, {SharedDown});
    shared_down.scale(0, scale_);
    if (spec.shared_width == spec.width && is_alike(shared_gate_up, gate_up) &&
        is_alike(shared_down, down)) {
      down.append(shared_down);
      ++stacked;
    } else {
      shared_gate_up_ = loader.upload(std::exchange(shared_gate_up, {}), 1);
      shared_down_ = loader.upload(std::move(shared_down), 1);
      zeros_ = to_device(loader.device(), std::vector<int32_t>(most_tokens), most_tokens);
    }
  }
  gate_up = by_expert(std::move(gate_up), spec.count);
  if (stacked > spec.count) gate_up.append(shared_gate_up);
  router_ = loader.upload(router, std::ssize(router) / loader.spec().width);
  gate_up_ = loader.upload(std::move(gate_up), stacked);
  down_ = loader.upload(std::move(down), stacked);
  chosen_ = loader.device().allocate(DType::I32, most_tokens, listed());
}

void ExpertsBlock::add(ProgramBuilder& builder, const Tensor& x) const {
  const ProgramBuilder::Scope scope(builder);
  const Route route = {.x = x,
                       .weights = router_,
                       .experts = chosen_.tensor().slice_rows(0, x.rows),
                       .shares = builder.temporary(x.rows, listed()),
                       .norm = {gate_up_.norm, gate_up_.eps},
                       .scoring = spec_.scoring,
                       .normalize = spec_.normalize,
                       .scale = scale_,
                       .shared = spec_.shared_width > 0};
  const Tensor sum = shared_down_.weights ? builder.temporary(x.rows, x.cols) : x;
  builder.add(Experts{.x = x,
                      .gate_up = gate_up_.weights,
                      .down = down_.weights,
                      .experts = route.experts,
                      .shares = route.shares,
                      .y = sum,
                      .norm = route.norm,
                      .residual = x,
                      .route = route});
  if (!shared_down_.weights) return;
  builder.add(Experts{.x = x,
                      .gate_up = shared_gate_up_.weights,
                      .down = shared_down_.weights,
                      .experts = zeros_.tensor().slice_rows(0, x.rows),
                      .shares = route.shares.slice_cols(spec_.chosen, 1),
                      .y = x,
                      .norm = route.norm,
                      .residual = sum});
}

int ExpertsBlock::count_chosen(const Device& device, int64_t tokens) const {
  std::vector<int32_t> chosen(tokens * listed());
  device.download(chosen_.tensor().slice_rows(0, tokens),
                  std::as_writable_bytes(std::span(chosen)));
  std::erase(chosen, spec_.count);
  return static_cast<int>(std::set(chosen.begin(), chosen.end()).size());
}

}  // namespace packdot
