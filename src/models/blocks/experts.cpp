#include "models/blocks/experts.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

#include "runtime/transfer.h"

namespace packdot {

ExpertsBlock::ExpertsBlock(WeightLoader& loader, int layer, const ExpertsSpec& spec,
                           int64_t most_tokens)
    : spec_(spec),
      scale_(loader.spec().residual_scale),
      eps_(loader.spec().norm_eps),
      norm_(loader.upload(loader.floats(loader.spec().feed_forward_norm, layer))) {
  using enum TensorRole;
  std::vector<float> router = loader.floats(Router, layer);
  StoredExperts routed =
      spec.fused ? StoredExperts(loader, layer, {ExpertGatesAndUps}, ExpertDowns, spec.count)
                 : StoredExperts(loader, layer, {ExpertGates, ExpertUps}, ExpertDowns, spec.count);
  if (spec.shared_width > 0) {
    std::ranges::copy(loader.floats(SharedRouter, layer), std::back_inserter(router));
    StoredExperts shared(loader, layer, {SharedGate, SharedUp}, SharedDown, 1);
    shared.down.scale(0, scale_);
    if (routed.is_like(shared)) {
      routed.append(shared);
    } else {
      shared_.emplace(loader, std::move(shared));
      zeros_ = to_device(loader.device(), std::vector<int32_t>(most_tokens), most_tokens);
    }
  }
  router_ = loader.upload(router, std::ssize(router) / loader.spec().width);
  routed_.emplace(loader, std::move(routed));
  chosen_ = loader.device().allocate(DType::I32, most_tokens, listed());
}

Route ExpertsBlock::route(ProgramBuilder& builder, const Tensor& x) const {
  return {.x = x,
          .weights = router_,
          .experts = chosen_.tensor().slice_rows(0, x.rows),
          .shares = builder.temporary(x.rows, listed()),
          .norm = {norm_, eps_},
          .scoring = spec_.scoring,
          .normalize = spec_.normalize,
          .scale = scale_,
          .shared = spec_.shared_width > 0};
}

void ExpertsBlock::add(ProgramBuilder& builder, const Tensor& x) const {
  const ProgramBuilder::Scope scope(builder);
  const Route choice = route(builder, x);
  const Tensor sum = shared_ ? builder.temporary(x.rows, x.cols) : x;
  routed_->add(builder, {.x = x,
                         .experts = choice.experts,
                         .shares = choice.shares,
                         .y = sum,
                         .norm = choice.norm,
                         .residual = x,
                         .route = choice});
  if (!shared_) return;
  shared_->add(builder, {.x = x,
                         .experts = zeros_.tensor().slice_rows(0, x.rows),
                         .shares = choice.shares.slice_cols(spec_.chosen, 1),
                         .y = x,
                         .norm = choice.norm,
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
