#include "calibration/layer_rounder.h"

#include "calibration/feedback.h"
#include "calibration/token_weights.h"
#include "families/tensor_table.h"
#include "formats/group_rounder.h"
#include "io/input_file.h"
#include "io/recipe.h"

namespace packdot::calibration {
namespace {

const std::string kEmbedding = weight_name(TensorRole::Embedding);

/// One expert's or head's rows of a tensor. A shared expert has tensors of its own.
PackedMatrix part_of(const PackedMatrix& all, int expert, int count) {
  return expert == count || count == 1
             ? all
             : slice_rows(all, expert * (all.rows / count), all.rows / count);
}

bool is_shared(const std::string& name) { return role_named(name)->rank == 2; }

Weights stacked(const std::map<std::string, std::vector<PackedMatrix>>& parts) {
  Weights all;
  for (const auto& [name, each] : parts)
    all[name] = each.size() == 1 ? each.front() : stack_rows(each);
  return all;
}

/// One expert's biases of these tensors, end to end. Empty if they have none.
std::vector<float> biases_of(const Checkpoint& model, const std::vector<std::string>& names,
                             int expert) {
  std::vector<float> all;
  for (const std::string& name : names) {
    const CheckpointTensor* bias = model.find(name.substr(0, name.rfind('.')) + ".bias");
    if (bias == nullptr) continue;
    const std::vector<float> own = dequantize(slice_rows(bias->read(), expert, 1));
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

/// Whether a token's error in this product of a mixer reaches the later tokens. Latent attention's
/// inner products serve only the token that asks.
bool reaches_later_tokens(const Product& product) {
  using enum TensorRole;
  const TensorRole role = role_named(product.inputs.front())->role;
  return role != QueryUp && role != KeyUp && role != ValueUp;
}

std::string title_of(Part part) {
  if (part.layer >= 0) return fmt::format("layer {}", part.layer);
  return part.kind == Part::Kind::LayerInputs ? "the layers' inputs" : "the mean of the streams";
}

}  // namespace

LayerRounder::LayerRounder(const Subject& subject, const Checkpoint& plain)
    : subject_(subject),
      plain_(plain),
      parts_(parts_of(subject.spec)),
      exact_(subject.embed(subject.read(kEmbedding))) {
  for (const TensorSpec& tensor : tensor_table(subject.spec)) {
    const std::string name = weight_name(tensor.role, tensor.layer);
    if (tensor.role != TensorRole::LayerEmbeddings && is_quantised(*plain.find(name)) &&
        can_weigh_errors(format_of(name))) {
      improved_.insert(name);
    }
  }
  // A tied embedding is rounded last, as the head.
  rounded_ = subject.spec.tied ? exact_
                               : subject.embed(ready_[kEmbedding] = plain.find(kEmbedding)->read());
}

bool LayerRounder::improves(const std::string& name) const { return improved_.contains(name); }

PackedMatrix LayerRounder::take(const std::string& name) {
  for (; !ready_.contains(name) && next_part_ < parts_.size(); ++next_part_) {
    about(title_of(parts_[next_part_]), [&] {
      Stage stage(subject_, parts_[next_part_]);
      round_stage(stage);
    });
  }
  if (layer_named(name) < 0 && !ready_.contains(name))
    about("the output head", [&] { round_head(); });
  check(ready_.contains(name), "tensor {} cannot be calibrated: no product takes it", name);
  return ready_.extract(name).mapped();
}

Format LayerRounder::format_of(const std::string& name) const {
  return parse_format(plain_.find(name)->type);
}

void LayerRounder::keep(Stage& stage, const Weights& rounded) {
  stage.replace(rounded);
  for (const auto& [name, matrix] : rounded) {
    if (improves(name)) ready_[name] = matrix;
  }
}

void LayerRounder::round_plainly(Stage& stage, const std::string& name) const {
  const PackedMatrix stored = subject_.read(name);
  const Format format = format_of(name);
  stage.replace({{name, stored.format == format
                            ? stored
                            : quantize(stored, format, {.threads = subject_.products.threads()})}});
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

void LayerRounder::round_stage(Stage& stage) {
  const std::vector<Product>& products = stage.products();
  const Eigen::VectorXf alike = Eigen::VectorXf::Ones(exact_.residual.rows());
  const Eigen::VectorXf sinks =
      stage.part().kind == Part::Kind::Mixer ? sink_weights(exact_.residual) : alike;
  std::vector<Aim> aims(products.size());
  std::vector<Stage::Tap> taps;
  for (size_t i = 0; i < products.size(); ++i) {
    taps.push_back({i, products[i].inputs.empty() ? nullptr : &aims[i].input,
                    products[i].outputs.empty() ? nullptr : &aims[i].result});
  }
  stage.run(exact_, taps);
  const Eigen::VectorXf added = stream_weights(exact_.residual);

  const std::string table = weight_name(TensorRole::LayerEmbeddings);
  if (stage.weights().contains(table)) round_plainly(stage, table);
  for (size_t i = 0; i < products.size(); ++i) {
    const Product& product = products[i];
    if (product.of_experts()) {
      round_experts(stage, i, std::move(aims[i]), added);
    } else if (product.outputs.empty()) {
      round_inner(stage, i, std::move(aims[i]), reaches_later_tokens(product) ? sinks : alike);
    } else {
      const Floats input = round_last(stage, i, std::move(aims[i]), added);
      if (stage.only_adds(i)) return stage.add_product(rounded_, i, input);
    }
  }
  stage.run(rounded_);
}

void LayerRounder::round_inner(Stage& stage, size_t product, Aim aim,
                               const Eigen::VectorXf& weights) {
  const auto& [names, none, heads] = stage.products()[product];
  Floats x, &shift = aim.input;
  stage.peek(rounded_, {product, &x});
  shift -= x;
  x = weights.asDiagonal() * x;
  shift = weights.asDiagonal() * shift;
  Weights stored;
  for (const std::string& name : names) stored[name] = subject_.read(name);
  std::map<std::string, std::vector<PackedMatrix>> parts;
  const int64_t cols = x.cols() / heads;
  for (int head = 0; head < heads; ++head) {
    std::vector<std::pair<PackedMatrix, Format>> matrices;
    matrices.reserve(names.size());
    for (const std::string& name : names)
      matrices.emplace_back(part_of(stored[name], head, heads), format_of(name));
    const std::vector<PackedMatrix> rounded =
        heads == 1 ? round_inputs(matrices, x, shift)
                   : round_inputs(matrices, x.middleCols(head * cols, cols),
                                  shift.middleCols(head * cols, cols));
    for (size_t i = 0; i < names.size(); ++i) parts[names[i]].push_back(rounded[i]);
  }
  keep(stage, stacked(parts));
}

Floats LayerRounder::round_last(Stage& stage, size_t product, Aim aim,
                                const Eigen::VectorXf& weights) {
  Floats hidden, shortfall;
  stage.peek(rounded_, {product, &hidden, &shortfall});
  shortfall = weights.asDiagonal() * (std::exchange(aim.result, {}) - shortfall);
  hidden = weights.asDiagonal() * hidden;
  const std::string& name = stage.products()[product].outputs.front();
  keep(stage, {{name, round_output(subject_.read(name), format_of(name), hidden, shortfall,
                                   stage.gain_of(name))}});
  hidden = weights.cwiseInverse().asDiagonal() * hidden;
  return hidden;
}

void LayerRounder::round_experts(Stage& stage, size_t product, Aim aim,
                                 const Eigen::VectorXf& weights) {
  const Product& own = stage.products()[product];
  std::vector<std::string> all_names = own.inputs;
  all_names.insert(all_names.end(), own.outputs.begin(), own.outputs.end());
  if (std::ranges::none_of(all_names, [&](const std::string& name) { return improves(name); })) {
    for (const std::string& name : all_names) round_plainly(stage, name);
    return;
  }

  const Products& products = subject_.products;
  const auto& spec =
      std::get<ExpertsSpec>(subject_.spec.layer_specs[stage.part().layer].feed_forward);
  const int count = spec.count;
  std::vector<Sample> samples(count + (spec.shared_width > 0 ? 1 : 0));
  const Stage::Choices choices = stage.choose(rounded_, product);
  Floats x, &shift = aim.input;
  stage.peek(rounded_, {product, &x});
  shift -= x;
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
  for (const std::string& name : all_names) stored[name] = subject_.read(name);

  std::map<std::string, std::vector<PackedMatrix>> parts;
  std::vector<std::vector<PackedMatrix>> gates_and_ups;
  for (int e = 0; e < std::ssize(samples); ++e) {
    const std::vector<std::string> names = names_of(own.inputs, e);
    std::vector<std::pair<PackedMatrix, Format>> matrices;
    for (const std::string& name : names)
      matrices.emplace_back(part_of(stored[name], e, count), format_of(name));
    const auto of_expert = [&](const Floats& all) -> Floats {
      return samples[e].shares.asDiagonal() * all(samples[e].tokens, Eigen::indexing::all);
    };
    gates_and_ups.push_back(round_inputs(matrices, of_expert(x), of_expert(shift)));
    for (size_t i = 0; i < names.size(); ++i) parts[names[i]].push_back(gates_and_ups[e][i]);
  }
  keep(stage, stacked(std::exchange(parts, {})));

  // A token's experts share its shortfall, so each aims at what those before have left.
  Floats shortfall;
  stage.peek(rounded_, {product, nullptr, &shortfall});
  shortfall = weights.asDiagonal() * (std::exchange(aim.result, {}) - shortfall);
  for (int e = 0; e < std::ssize(samples); ++e) {
    const auto& [tokens, shares] = samples[e];
    const std::string name = names_of(own.outputs, e).front();
    const Floats hidden =
        shares.asDiagonal() *
        products.multiply(x(tokens, Eigen::indexing::all), gates_and_ups[e],
                          subject_.spec.activation,
                          biases_of(subject_.checkpoint, names_of(own.inputs, e), e));
    parts[name].push_back(round_output(part_of(stored[name], e, count), format_of(name), hidden,
                                       shortfall(tokens, Eigen::indexing::all)));
    const Floats change =
        floats_of(parts[name].back()) - floats_of(part_of(stage.weights().at(name), e, count));
    shortfall(tokens, Eigen::indexing::all) -=
        products.multiply(hidden, {{products.quick(as_matrix(change))}});
  }
  keep(stage, stacked(parts));
}

void LayerRounder::round_head() {
  const Floats x = subject_.head_input(std::move(rounded_.residual));
  if (!subject_.spec.tied) {
    const std::string name = weight_name(TensorRole::Head);
    ready_[name] = round_inputs({{subject_.read(name), format_of(name)}}, x,
                                subject_.head_input(std::move(exact_.residual)) - x)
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
