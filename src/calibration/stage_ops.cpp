#include "calibration/stage_ops.h"

#include <algorithm>

#include "families/tensor_table.h"

namespace packdot::calibration {
namespace {

bool ends_a_block(const std::string& name) {
  using enum TensorRole;
  const TensorRole role = role_named(name)->role;
  return role == AttentionOutput || role == DeltaOutput || role == Down || role == LayerInputOutput;
}

void append_names(std::vector<std::string>& names, const WeightLoader& loader,
                  const Matrix& matrix) {
  std::ranges::copy(loader.names_of(matrix), std::back_inserter(names));
}

}  // namespace

StageOps::StageOps(const Subject& subject, Part part, const Weights& weights)
    : pass(subject), builder_(subject.products.device(), subject.chunk_length) {
  Checkpoint view = {.tensors = subject.checkpoint.tensors};
  for (CheckpointTensor& tensor : view.tensors) {
    if (const auto own = weights.find(tensor.name); own != weights.end()) {
      tensor.read = [own] { return own->second; };
      tensor.read_sorted = {};
    }
  }
  WeightLoader loader(view, subject.spec, subject.products.device());
  add_ops(loader, part, subject.chunk_length);
  ops = std::move(builder_.ops());
  find_products(loader);
}

void StageOps::add_ops(WeightLoader& loader, Part part, int64_t tokens) {
  const ModelSpec& spec = loader.spec();
  residual = builder_.temporary(tokens, int64_t{spec.streams.count} * spec.width);
  switch (part.kind) {
    case Part::Kind::LayerInputs:
      pass.ids = ids_ = loader.device().allocate(DType::I32, 1, tokens);
      result = block_.emplace<LayerInputs>(loader).add(builder_, pass.ids, residual);
      break;
    case Part::Kind::Mixer: {
      const MixerHalf& half = block_.emplace<MixerHalf>(loader, part.layer);
      if (half.ngrams) pass.ngrams = builder_.temporary(tokens, spec.ngrams.width());
      half.add_output(builder_, half.mix(builder_, pass, residual, true), residual);
      break;
    }
    case Part::Kind::FeedForward: {
      const FeedForwardHalf& half = block_.emplace<FeedForwardHalf>(loader, part.layer, tokens);
      if (half.input)
        layer_inputs = builder_.temporary(tokens, int64_t{spec.layers} * spec.layer_input_width);
      half.add(builder_, residual, layer_inputs);
      break;
    }
    case Part::Kind::Ending:
      result =
          block_.emplace<Connection>(loader, -1, StreamReader::Head).read(builder_, residual).x;
      break;
  }
}

void StageOps::find_products(const WeightLoader& loader) {
  for (size_t i = 0; i < ops.size(); ++i) {
    if (const auto* linear = std::get_if<Linear>(&ops[i])) {
      Product& product = products.emplace_back();
      append_names(product.inputs, loader, linear->weights);
      if (ends_a_block(product.inputs.front())) product.inputs.swap(product.outputs);
      places.push_back({i, i + 1, linear->x, linear->norm, linear->y});
    } else if (const auto* heads = std::get_if<HeadLinear>(&ops[i])) {
      products.push_back({.heads = heads->weights.experts()});
      append_names(products.back().inputs, loader, heads->weights);
      places.push_back({i, i + 1, heads->x, {}, heads->y});
    } else if (const auto* experts = std::get_if<Experts>(&ops[i])) {
      // A shared expert that is unlike the others follows them, in an op without a route.
      if (experts->route) {
        products.emplace_back();
        places.push_back({.first = i, .x = experts->x, .norm = experts->norm});
      }
      append_names(products.back().inputs, loader, experts->gate_up);
      append_names(products.back().outputs, loader, experts->down);
      places.back().end = i + 1;
      places.back().y = experts->y;
    }
  }
}

float StageOps::gain_of(const std::string& output) const {
  if (const auto* mixer = std::get_if<MixerHalf>(&block_))
    return std::visit([](const BlockOutput& block) { return block.output_gain(); }, mixer->block);
  return role_named(output)->role == TensorRole::Down
             ? std::get<FeedForwardHalf>(block_).mlp->output_gain()
             : 1;
}

}  // namespace packdot::calibration
