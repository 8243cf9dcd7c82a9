#include "models/flux/transformer.h"

#include <fmt/format.h>

#include <cmath>

#include "models/flux/shapes.h"
#include "runtime/program_builder.h"
#include "runtime/transfer.h"

namespace packdot::flux {
namespace {

constexpr double kRopeBase = 2000;
/// Between the pictures, on axis 0.
constexpr int kPictureSpacing = 10;

/// [axes, tokens]: an image token has its picture, row and column on axes 0 to 2, and a text token
/// its place on axis 3.
std::vector<int32_t> positions_of(const JointLayout& layout) {
  const int64_t tokens = layout.text_tokens + layout.image_tokens();
  std::vector<int32_t> positions(kRopeAxes * tokens);
  for (int i = 0; i < layout.text_tokens; ++i) positions[3 * tokens + i] = i;
  int64_t token = layout.text_tokens;
  for (int picture = 0; picture < std::ssize(layout.grids); ++picture) {
    const LatentGrid grid = layout.grids[picture];
    for (int i = 0; i < grid.tokens(); ++i, ++token) {
      positions[token] = picture * kPictureSpacing;
      positions[tokens + token] = i / grid.cols;
      positions[2 * tokens + token] = i % grid.cols;
    }
  }
  return positions;
}

std::vector<float> frequencies_of(int head_size) {
  const std::vector<float> axis = rope_table({head_size / kRopeAxes, kRopeBase}).frequencies;
  std::vector<float> frequencies;
  for (int i = 0; i < kRopeAxes; ++i)
    frequencies.insert(frequencies.end(), axis.begin(), axis.end());
  return frequencies;
}

std::vector<float> time_embedding(float time, int channels) {
  const int half = channels / 2;
  std::vector<float> embedding(channels);
  for (int j = 0; j < half; ++j) {
    const double angle = 1000.0 * time * std::pow(10000.0, -static_cast<double>(j) / half);
    embedding[j] = static_cast<float>(std::cos(angle));
    embedding[half + j] = static_cast<float>(std::sin(angle));
  }
  return embedding;
}

Linear with_swiglu(Linear op) {
  op.swiglu = true;
  return op;
}

Linear gated(Linear op, const Tensor& gate) {
  op.gate = gate;
  op.residual = op.y;
  return op;
}

}  // namespace

int64_t JointLayout::image_tokens() const {
  int64_t tokens = 0;
  for (const LatentGrid grid : grids) tokens += grid.tokens();
  return tokens;
}

Transformer::Transformer(const Device& device, const DenoiserConfig& config,
                         const TransformerWeights& weights, JointLayout layout)
    : device_(device),
      config_(config),
      weights_(weights),
      layout_(std::move(layout)),
      tokens_(layout_.text_tokens + layout_.image_tokens()),
      cache_(device, tokens_, config.width / config.head_size, config.head_size) {
  const auto floats = [&](int64_t rows, int64_t cols) {
    return device.allocate(DType::F32, rows, cols);
  };
  const int64_t width = config.width;
  latents_ = floats(layout_.image_tokens(), config.latent_channels);
  prediction_ = floats(layout_.grids.front().tokens(), config.latent_channels);
  time_ = floats(1, config.time_channels);
  gated_ = to_device(device, std::vector(2 * width, 1.0F));
  condition_ = floats(1, width);
  double_steering_ = {floats(1, 6 * width), floats(1, 6 * width)};
  single_steering_ = floats(1, 3 * width);
  final_steering_ = floats(1, 2 * width);
  positions_ = to_device(device, positions_of(layout_), kRopeAxes);
  frequencies_ = to_device(device, frequencies_of(config.head_size));
  stream_ = floats(tokens_, width);
  qkv_ = device.allocate(weights.qkv_type, tokens_, 3 * width);
  joined_ = floats(tokens_, width + config.mlp_width);
  picture_starts_ = to_device(device, std::vector{0, static_cast<int32_t>(prediction().rows)});
}

Tensor Transformer::latent(size_t index) const {
  int64_t first = 0;
  for (size_t i = 0; i < index; ++i) first += layout_.grids[i].tokens();
  return latents_.tensor().slice_rows(first, layout_.grids[index].tokens());
}

void Transformer::set_inputs(const Tensor& text_projection, float time) const {
  const std::vector<float> embedding = time_embedding(time, config_.time_channels);
  device_.upload(time_, std::as_bytes(std::span(embedding)));
  device_.run(WeightedSum{text_projection, rows_of(kText, stream_)});
}

Transformer::Steering Transformer::steering(const Tensor& vectors, int64_t width, int index) {
  const auto vector = [&](int64_t i) { return vectors.slice_cols((3 * index + i) * width, width); };
  return {{vector(0), vector(1)}, vectors.cols > 2 * width ? vector(2) : Tensor{}};
}

Tensor Transformer::rows_of(Stream stream, const Tensor& joint) const {
  const int64_t text = layout_.text_tokens;
  return stream == kText ? joint.slice_rows(0, text) : joint.slice_rows(text, tokens_ - text);
}

Tensor Transformer::picture_rows(const Tensor& joint) const {
  return joint.slice_rows(layout_.text_tokens, prediction().rows);
}

Tensor Transformer::joined(const Layer& reader) const {
  return {joined_.tensor().memory, reader.input, tokens_, joined_.tensor().cols};
}

KvAppend Transformer::append(const BlockWeights& block, int64_t first, int64_t count) const {
  const auto part = [&](int64_t i) {
    return qkv_.tensor().slice_rows(first, count).slice_cols(i * config_.width, config_.width);
  };
  KvAppend op = cache_.append(part(1), part(2), first);
  op.rope = QkNormRope{.q = part(0),
                       .k = op.k,
                       .positions = positions_.tensor().slice_cols(first, count),
                       .frequencies = frequencies_,
                       .pairing = RopePairing::Adjacent,
                       .q_norm = {block.q_norm},
                       .k_norm = {block.k_norm}};
  return op;
}

void Transformer::attend(const BlockWeights& block, bool whole, const Tensor& y,
                         std::vector<Op>& ops) const {
  const Tensor q = qkv_.tensor().slice_cols(0, config_.width);
  cache_.attend(whole ? q : picture_rows(q), {}, {}, y,
                {.value_scale = 1 / block.value_scale,
                 .query_starts = whole ? Tensor{} : picture_starts_.tensor()},
                ops);
}

Stage Transformer::input_stage() const {
  const Tensor before_silu = gated_.tensor().slice_cols(0, config_.width);
  return {kFirstPhase,
          "input_projection",
          stream_,
          {weights_.time_input(time_, before_silu), SwiGlu{gated_, condition_},
           weights_.time_output(condition_, before_silu), SwiGlu{gated_, condition_},
           weights_.double_modulation[kText](condition_, double_steering_[kText]),
           weights_.double_modulation[kImage](condition_, double_steering_[kImage]),
           weights_.single_modulation(condition_, single_steering_),
           weights_.final_modulation(condition_, final_steering_),
           weights_.image_input(latents_, rows_of(kImage, stream_))}};
}

void Transformer::add_double_block(int index, std::vector<Stage>& stages) const {
  const std::array<BlockWeights, 2>& block = weights_.double_blocks[index];
  const Tensor both = joined(block[kImage].output);
  const Tensor attended = both.slice_cols(0, config_.width);
  const Tensor hidden = both.slice_cols(config_.width, config_.mlp_width);
  std::vector<Op> attention;
  std::vector<Op> mlp;
  for (const Stream s : {kText, kImage}) {
    const Tensor x = rows_of(s, stream_);
    const Steering first = steering(double_steering_[s], config_.width, 0);
    attention.emplace_back(block[s].qkv(x, rows_of(s, qkv_), first.modulation));
    attention.emplace_back(append(block[s], s == kText ? 0 : layout_.text_tokens, x.rows));
  }
  attend(block[kImage], true, attended, attention);
  for (const Stream s : {kText, kImage}) {
    const Tensor x = rows_of(s, stream_);
    const Steering first = steering(double_steering_[s], config_.width, 0);
    const Steering second = steering(double_steering_[s], config_.width, 1);
    attention.emplace_back(gated(block[s].attention_output(rows_of(s, attended), x), first.gate));
    mlp.emplace_back(with_swiglu(block[s].mlp(x, rows_of(s, hidden), second.modulation)));
    mlp.emplace_back(gated(block[s].output(rows_of(s, hidden), x), second.gate));
  }
  const std::string name = fmt::format("double_block_{}", index);
  stages.push_back({"double_blocks", name + "_attn", stream_, std::move(attention)});
  stages.push_back({"double_blocks", name, stream_, std::move(mlp)});
}

void Transformer::add_single_block(int index, bool whole, std::vector<Stage>& stages) const {
  const BlockWeights& block = weights_.single_blocks[index];
  const auto [modulation, gate] = steering(single_steering_, config_.width, 0);
  const Tensor x = whole ? stream() : picture_rows(stream_);
  const Tensor both = joined(block.output).slice_rows(0, x.rows);
  const Tensor attended = both.slice_cols(0, config_.width);
  const Tensor hidden = both.slice_cols(config_.width, config_.mlp_width);
  std::vector<Op> attention = {append(block, 0, tokens_)};
  attend(block, whole, attended, attention);
  const std::string name = fmt::format("single_block_{}", index);
  stages.push_back({.phase = "single_linear1",
                    .ops = {block.qkv(stream_, qkv_, modulation),
                            with_swiglu(block.mlp(x, hidden, modulation))}});
  stages.push_back({"single_attention", name + "_attn", attended, std::move(attention)});
  stages.push_back({"single_mlp", name, stream_, {gated(block.output(both, x), gate)}});
}

std::vector<Stage> Transformer::stages(const Pass& pass, bool inspected) const {
  Tensor tail = stream_;
  tail.memory = pass.tail;
  std::vector<Stage> stages = {input_stage()};
  for (int i = 0; i < pass.double_blocks; ++i) add_double_block(i, stages);
  stages.push_back({"double_blocks", "double_blocks", stream_});
  for (int i = 0; i < pass.single_blocks; ++i) {
    add_single_block(i, inspected || i + 1 < pass.single_blocks, stages);
    if (i + 1 == pass.tail_start) stages.back().ops.emplace_back(WeightedSum{stream_, tail});
  }
  if (tail) {
    stages.back().ops.emplace_back(pass.tail_start > 0 ? WeightedSum{tail, tail, -1, stream_, 1}
                                                       : WeightedSum{stream_, stream_, 1, tail, 1});
  }
  const Modulation modulation = steering(final_steering_, config_.width, 0).modulation;
  stages.push_back({.phase = "final_update",
                    .ops = {weights_.output(picture_rows(stream_), prediction_, modulation)}});
  return stages;
}

}  // namespace packdot::flux
