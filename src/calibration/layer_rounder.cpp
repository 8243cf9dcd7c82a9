#include "calibration/layer_rounder.h"

#include "calibration/feedback.h"
#include "calibration/token_weights.h"
#include "families/tensor_table.h"
#include "formats/group_rounder.h"
#include "io/input_file.h"

namespace packdot::calibration {
namespace {

const std::string kEmbedding = weight_name(TensorRole::Embedding);

/// One expert's rows of a tensor. A shared expert has tensors of its own.
PackedMatrix part_of(const PackedMatrix& all, int expert, int count) {
  return expert == count ? all : slice_rows(all, expert * (all.rows / count), all.rows / count);
}

bool is_shared(const std::string& name) { return role_named(name)->rank == 2; }

Weights stacked(const std::map<std::string, std::vector<PackedMatrix>>& parts) {
  Weights all;
  for (const auto& [name, each] : parts) all[name] = stack_rows(each);
  return all;
}

}  // namespace

LayerRounder::LayerRounder(const Subject& subject, const Checkpoint& plain,
                           std::span<const Token> tokens)
    : subject_(subject), plain_(plain), exact_(subject.embed(subject.read(kEmbedding), tokens)) {
  // A tied embedding is rounded last, as the head.
  rounded_ = subject.spec.tied
                 ? exact_
                 : subject.embed(ready_[kEmbedding] = plain.find(kEmbedding)->read(), tokens);
}

PackedMatrix LayerRounder::take(const std::string& name) {
  const int halves = 2 * subject_.spec.layers;
  for (; !ready_.contains(name) && next_half_ <= halves; ++next_half_) {
    about(next_half_ == halves ? "the output head" : fmt::format("layer {}", next_half_ / 2), [&] {
      if (next_half_ == halves) return round_head();
      HalfLayer half(subject_, next_half_);
      half.experts() != nullptr ? round_experts(half) : round_dense(half);
    });
  }
  return ready_.extract(name).mapped();
}

Format LayerRounder::format_of(const std::string& name) const {
  return parse_format(plain_.find(name)->type);
}

void LayerRounder::keep(HalfLayer& half, const Weights& rounded) {
  half.replace(rounded);
  ready_.insert(rounded.begin(), rounded.end());
}

std::vector<PackedMatrix> LayerRounder::round_inputs(
    const std::vector<std::pair<PackedMatrix, Format>>& matrices, const Floats& x,
    const Floats& shift) const {
  const Products& products = subject_.products;
  Moments moments = products.moments(x, shift);
  const ErrorFeedback feedback(products, moments.covariance, damping_for(x));
  moments.cross.sum.transposeInPlace();
  moments.cross.difference.transposeInPlace();
  std::vector<PackedMatrix> rounded;
  for (const auto& [weights, format] : matrices) {
    const Floats values = floats_of(weights);
    Estimate pull = {Floats::Zero(weights.rows, weights.cols),
                     Floats::Zero(weights.rows, weights.cols)};
    products.add_exact(pull.sum, values, moments.cross.sum);
    products.add_exact(pull.difference, values, moments.cross.difference);
    rounded.push_back(feedback.round(weights, pull, format));
  }
  return rounded;
}

PackedMatrix LayerRounder::round_output(const PackedMatrix& weights, Format format, const Floats& x,
                                        const Floats& shortfall, float gain) const {
  Moments moments = subject_.products.moments(x, shortfall);
  moments.cross.sum /= gain;
  moments.cross.difference /= gain;
  return ErrorFeedback(subject_.products, moments.covariance, damping_for(x))
      .round(weights, moments.cross, format);
}

void LayerRounder::round_dense(HalfLayer& half) {
  {
    std::vector<std::pair<PackedMatrix, Format>> matrices;
    for (const std::string& name : half.inputs())
      matrices.emplace_back(subject_.read(name), format_of(name));
    Floats x = half.normalize(rounded_);
    Floats shift = half.normalize(exact_);
    shift -= x;
    if (half.is_mixer()) {
      const Eigen::VectorXf weights = sink_weights(exact_);
      x = weights.asDiagonal() * x;
      shift = weights.asDiagonal() * shift;
    }
    half.run(exact_);
    const std::vector<PackedMatrix> rounded = round_inputs(matrices, x, shift);
    for (size_t i = 0; i < rounded.size(); ++i) keep(half, {{half.inputs()[i], rounded[i]}});
  }
  Floats hidden, shortfall = rounded_;
  half.run(shortfall, &hidden);
  const Eigen::VectorXf weights = stream_weights(exact_);
  shortfall = weights.asDiagonal() * (exact_ - shortfall);
  hidden = weights.asDiagonal() * hidden;
  const std::string& name = half.outputs().front();
  keep(half, {{name, round_output(subject_.read(name), format_of(name), hidden, shortfall,
                                  half.output_gain())}});
  hidden = weights.cwiseInverse().asDiagonal() * hidden;
  half.add_output(rounded_, hidden);
}

void LayerRounder::round_experts(HalfLayer& half) {
  const Products& products = subject_.products;
  const int count = half.experts()->count;
  std::vector<Sample> samples(count + (half.experts()->shared_width > 0 ? 1 : 0));
  const HalfLayer::Choices choices = half.choose(rounded_);
  const Floats x = half.normalize(rounded_);
  const Floats shift = half.normalize(exact_) - x;
  half.run(exact_);
  const Eigen::VectorXf weights = stream_weights(exact_);
  for (int e = 0; e < std::ssize(samples); ++e) {
    const Eigen::VectorXf shares =
        (choices.experts.array() == e).select(choices.shares, 0).rowwise().sum();
    for (int64_t token = 0; token < shares.size(); ++token) {
      if (shares[token] != 0) samples[e].tokens.push_back(token);
    }
    samples[e].shares = shares.cwiseProduct(weights)(samples[e].tokens) *
                        (e == count ? subject_.spec.residual_scale : 1);
  }
  const auto names_of = [&](std::vector<std::string> names, int e) {
    std::erase_if(names, [&](const std::string& name) { return is_shared(name) != (e == count); });
    return names;
  };
  Weights stored;
  for (const auto& [name, quick] : half.weights()) stored[name] = subject_.read(name);

  std::map<std::string, std::vector<PackedMatrix>> parts;
  std::vector<std::vector<PackedMatrix>> gates_and_ups;
  for (int e = 0; e < std::ssize(samples); ++e) {
    const std::vector<std::string> names = names_of(half.inputs(), e);
    std::vector<std::pair<PackedMatrix, Format>> matrices;
    for (const std::string& name : names)
      matrices.emplace_back(part_of(stored[name], e, count), format_of(name));
    const auto of_expert = [&](const Floats& all) -> Floats {
      return samples[e].shares.asDiagonal() * all(samples[e].tokens, Eigen::all);
    };
    gates_and_ups.push_back(round_inputs(matrices, of_expert(x), of_expert(shift)));
    for (size_t i = 0; i < names.size(); ++i) parts[names[i]].push_back(gates_and_ups[e][i]);
  }
  keep(half, stacked(std::exchange(parts, {})));

  // A token's experts share its shortfall, so each aims at what those before have left.
  Floats shortfall = rounded_;
  half.run(shortfall);
  shortfall = weights.asDiagonal() * (exact_ - shortfall);
  for (int e = 0; e < std::ssize(samples); ++e) {
    const auto& [tokens, shares] = samples[e];
    const std::string name = names_of(half.outputs(), e).front();
    const Floats hidden =
        shares.asDiagonal() * products.multiply(x(tokens, Eigen::all), gates_and_ups[e], true);
    parts[name].push_back(round_output(part_of(stored[name], e, count), format_of(name), hidden,
                                       shortfall(tokens, Eigen::all)));
    const Floats change =
        floats_of(parts[name].back()) - floats_of(part_of(half.weights().at(name), e, count));
    shortfall(tokens, Eigen::all) -=
        products.multiply(hidden, {{products.quick(as_matrix(change))}});
  }
  keep(half, stacked(parts));
  half.run(rounded_);
}

void LayerRounder::round_head() {
  const std::string norm = weight_name(TensorRole::OutputNorm);
  const Floats x = subject_.normalize(rounded_, norm);
  if (!subject_.spec.tied) {
    const std::string name = weight_name(TensorRole::Head);
    ready_[name] = round_inputs({{subject_.read(name), format_of(name)}}, x,
                                subject_.normalize(exact_, norm) - x)
                       .front();
    return;
  }
  // As the embedding, its errors count alike in every direction.
  constexpr float kTiedDamping = 0.1F;
  const ErrorFeedback feedback(subject_.products, subject_.products.moments(x, {}).covariance,
                               damping_for(x) + kTiedDamping);
  ready_[kEmbedding] = feedback.round(subject_.read(kEmbedding), {}, format_of(kEmbedding));
}

}  // namespace packdot::calibration
