#include "models/blocks/experts.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>
#include <utility>

#include "runtime/transfer.h"

namespace packdot {

ExpertsBlock::ExpertsBlock(WeightLoader& loader, int layer, const ExpertsSpec& spec,
                           int64_t most_tokens)
    : spec_(spec),
      scale_(loader.spec().residual_scale),
      activation_(loader.spec().activation),
      eps_(loader.spec().norm_eps) {
  using enum TensorRole;
  norm_ = loader.upload(
      loader.input_norm(spec.mlp_width > 0 ? ExpertsNorm : loader.spec().feed_forward_norm, layer));
  load_router(loader, layer);
  StoredExperts routed =
      spec.fused ? StoredExperts(loader, layer, {ExpertGatesAndUps}, ExpertDowns, spec.count)
                 : StoredExperts(loader, layer, {ExpertGates, ExpertUps}, ExpertDowns, spec.count);
  if (spec.shared_width > 0) {
    StoredExperts shared(loader, layer, {SharedGate, SharedUp}, SharedDown, 1);
    shared.down.scale(0, scale_);
    if (routed.is_like(shared)) {
      routed.append(shared);
    } else {
      shared_.emplace(loader, std::move(shared));
      zeros_ = to_device(loader.device(), std::vector<int32_t>(most_tokens), most_tokens);
    }
  }
  routed_.emplace(loader, std::move(routed));
  chosen_ = loader.device().allocate(DType::I32, most_tokens, listed());
}

void ExpertsBlock::load_router(WeightLoader& loader, int layer) {
  using enum TensorRole;
  const int64_t width = loader.spec().width;
  const int64_t count = spec_.count + (spec_.shared_width > 0 ? 1 : 0);
  std::vector<float> router = loader.floats(Router, layer), bias = loader.bias(Router, layer);
  if (spec_.shared_width > 0 && spec_.shared_gate) {
    std::ranges::copy(loader.floats(SharedRouter, layer), std::back_inserter(router));
  } else if (spec_.shared_width > 0) {
    constexpr float kOpenGate = 64;  // whose logistic function is 1 in f32
    router.resize(count * width);
    bias.resize(count);
    bias.back() = kOpenGate;
  }
  router_ = loader.upload(router, count);
  router_bias_ = loader.upload(bias);
  if (spec_.choice_bias) {
    std::vector<float> choice_bias = loader.floats(ChoiceBias, layer);
    choice_bias.resize(count);
    choice_bias_ = loader.upload(choice_bias);
  }
  router_norm_ = norm_;
  if (spec_.mlp_width == 0) return;
  std::vector<float> norm = loader.floats(RouterNorm, layer);
  for (float& weight : norm) weight /= std::sqrt(static_cast<float>(width));
  router_norm_ = loader.upload(norm);
  expert_scales_ = loader.upload(loader.floats(ExpertScales, layer));
}

Route ExpertsBlock::route(ProgramBuilder& builder, const Tensor& x) const {
  return {.x = x,
          .weights = router_,
          .experts = chosen_.tensor().slice_rows(0, x.rows),
          .shares = builder.temporary(x.rows, listed()),
          .norm = {router_norm_, eps_},
          .bias = router_bias_,
          .scoring = spec_.scoring,
          .choice_bias = choice_bias_,
          .normalize = spec_.normalize,
          .scale = scale_ * spec_.scale,
          .shared = spec_.shared_width > 0,
          .expert_scales = expert_scales_};
}

void ExpertsBlock::add(ProgramBuilder& builder, const Tensor& x, const Destination& to) const {
  const ProgramBuilder::Scope scope(builder);
  const Route choice = route(builder, x);
  Experts op = {.x = x,
                .experts = choice.experts,
                .shares = choice.shares,
                .y = shared_ ? builder.temporary(x.rows, x.cols) : to.y,
                .norm = {norm_, eps_},
                .residual = to.adds ? to.y : Tensor(),
                .route = choice,
                .activation = activation_};
  routed_->add(builder, op);
  if (!shared_) return;
  op.experts = zeros_.tensor().slice_rows(0, x.rows);
  op.shares = choice.shares.slice_cols(spec_.chosen, 1);
  op.residual = std::exchange(op.y, to.y);
  op.route.reset();
  shared_->add(builder, op);
}

int ExpertsBlock::count_chosen(const Device& device, int64_t tokens) const {
  std::vector<int32_t> chosen(tokens * listed());
  device.download(chosen_.tensor().slice_rows(0, tokens),
                  std::as_writable_bytes(std::span(chosen)));
  std::erase(chosen, spec_.count);
  return static_cast<int>(std::set(chosen.begin(), chosen.end()).size());
}

}  // namespace packdot
