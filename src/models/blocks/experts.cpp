#include "models/blocks/experts.h"

#include <set>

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

}  // namespace

ExpertsBlock::ExpertsBlock(WeightLoader& loader, int layer, const ExpertsSpec& spec,
                           int64_t most_tokens)
    : spec_(spec), scale_(loader.spec().residual_scale) {
  using enum TensorRole;
  router_ = loader.upload(loader.floats(Router, layer), spec.count);
  std::vector<float> norm = loader.floats(FeedForwardNorm, layer);
  gate_up_ = loader.upload(
      by_expert(spec.fused ? loader.read(layer, {ExpertGatesAndUps}, std::move(norm))
                           : loader.read(layer, {ExpertGates, ExpertUps}, std::move(norm)),
                spec.count),
      spec.count);
  down_ = loader.upload(loader.read(layer, {ExpertDowns}), spec.count);
  chosen_ = loader.device().allocate(DType::I32, most_tokens, spec.chosen);
}

void ExpertsBlock::add(ProgramBuilder& builder, const Tensor& x) const {
  const ProgramBuilder::Scope scope(builder);
  const Route route = {.x = x,
                       .weights = router_,
                       .experts = chosen_.tensor().slice_rows(0, x.rows),
                       .shares = builder.temporary(x.rows, spec_.chosen),
                       .norm = {gate_up_.norm, gate_up_.eps},
                       .scoring = spec_.scoring,
                       .normalize = spec_.normalize,
                       .scale = scale_};
  builder.add(Experts{.x = x,
                      .gate_up = gate_up_.weights,
                      .down = down_.weights,
                      .experts = route.experts,
                      .shares = route.shares,
                      .y = x,
                      .norm = route.norm,
                      .residual = x,
                      .route = route});
}

int ExpertsBlock::count_chosen(const Device& device, int64_t tokens) const {
  std::vector<int32_t> chosen(tokens * spec_.chosen);
  device.download(chosen_.tensor().slice_rows(0, tokens),
                  std::as_writable_bytes(std::span(chosen)));
  return static_cast<int>(std::set(chosen.begin(), chosen.end()).size());
}

}  // namespace packdot
