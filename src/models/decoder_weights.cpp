#include "models/decoder_weights.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "core/check.h"
#include "io/input_file.h"

namespace packdot {
namespace {

using Shape = std::vector<int64_t>;

std::string to_text(const Shape& shape) {
  std::string text;
  for (const int64_t extent : shape) text += fmt::format("{}{}", text.empty() ? "" : ", ", extent);
  return "[" + text + "]";
}

/// One of the matrices that a Projection stacks.
struct Part {
  std::string_view name;
  int64_t rows;
};

/// Walks a decoder's tensors. With no device it only checks them, so that one description serves
/// both the quick refusal and the long load.
class Loader {
 public:
  Loader(const Checkpoint& checkpoint, const DecoderSettings& settings, const Device* device)
      : checkpoint_(checkpoint), settings_(settings), device_(device) {
    for (const CheckpointTensor& tensor : checkpoint.tensors) by_name_[tensor.name] = &tensor;
  }

  DecoderWeights walk() {
    const DecoderSettings& s = settings_;
    DecoderWeights weights;
    load_rope(weights);
    weights.embedding = matrix("", {{"token_embd", s.vocabulary}}, s.width);
    for (int i = 0; i < s.layers; ++i) weights.layers.push_back(layer(fmt::format("blk.{}.", i)));
    weights.head = {.norm = vector("output_norm.weight", s.width),
                    .weights = by_name_.contains("output.weight")
                                   ? matrix("", {{"output", s.vocabulary}}, s.width)
                                   : weights.embedding,
                    .bias = bias("", {{"output", s.vocabulary}})};
    weights.nbytes = nbytes_;
    for (const CheckpointTensor& tensor : checkpoint_.tensors) {
      check(used_.contains(tensor.name), "tensor {} has no place in a {} model of {} layers",
            tensor.name, s.architecture, s.layers);
    }
    return weights;
  }

 private:
  DecoderLayer layer(const std::string& block) {
    const DecoderSettings& s = settings_;
    const auto projection = [&](const char* norm, const std::vector<Part>& parts, int64_t cols) {
      return Projection{norm != nullptr ? vector(block + norm, cols) : Buffer{},
                        matrix(block, parts, cols), bias(block, parts)};
    };
    const auto head_norm = [&](const char* name) {
      return s.qk_norm ? vector(block + name, s.head_size) : Buffer{};
    };
    const std::vector<Part> qkv = {
        {"attn_q", s.q_width()}, {"attn_k", s.kv_width()}, {"attn_v", s.kv_width()}};
    const std::vector<Part> gate_up = {{"ffn_gate", s.ffn_width}, {"ffn_up", s.ffn_width}};
    return {.qkv = projection("attn_norm.weight", qkv, s.width),
            .q_norm = head_norm("attn_q_norm.weight"),
            .k_norm = head_norm("attn_k_norm.weight"),
            .output = projection(nullptr, {{"attn_output", s.width}}, s.q_width()),
            .gate_up = projection("ffn_norm.weight", gate_up, s.width),
            .down = projection(nullptr, {{"ffn_down", s.width}}, s.ffn_width)};
  }

  void load_rope(DecoderWeights& weights) {
    RopeSettings rope = settings_.rope;
    if (by_name_.contains("rope_freqs.weight")) {
      rope.divisors = floats("rope_freqs.weight", settings_.head_size / 2);
    }
    const RopeTable table = rope_table(rope);
    weights.rope_frequencies = upload(table.frequencies);
    weights.rope_magnitude = table.magnitude;
  }

  const CheckpointTensor& take(const std::string& name, const Shape& shape) {
    const auto found = by_name_.find(name);
    check(found != by_name_.end(), "the model has no tensor {}", name);
    const CheckpointTensor& tensor = *found->second;
    check(tensor.shape == shape, "tensor {} must be {}, not {}", name, to_text(shape),
          to_text(tensor.shape));
    const auto formats = all_formats();
    if (std::ranges::find(formats, tensor.type, &FormatInfo::name) == formats.end()) {
      tensor.read();  // throws, naming the type
    }
    used_.insert(name);
    return tensor;
  }

  /// The parts are released as soon as they are repacked, and mapped pages with them.
  Matrix matrix(const std::string& block, const std::vector<Part>& parts, int64_t cols) {
    std::vector<PackedMatrix> packed;
    std::string names;
    for (const auto& [name, rows] : parts) {
      const std::string stem = block + std::string(name);
      const CheckpointTensor& tensor = take(stem + ".weight", {rows, cols});
      // Reading applies the first. The second only serves engines that round activations to FP4.
      used_.insert({stem + ".scale", stem + ".input_scale"});
      names += (names.empty() ? "" : ", ") + tensor.name;
      if (device_ != nullptr) packed.push_back(tensor.read());
    }
    if (device_ == nullptr) return {};
    Matrix loaded = about("tensor " + names, [&] { return device_->load(packed); });
    nbytes_ += loaded.nbytes();
    return loaded;
  }

  /// A bias is optional, but one that the first layer has cannot be missing from another.
  Buffer bias(const std::string& block, const std::vector<Part>& parts) {
    std::vector<float> stacked;
    bool any = false;
    for (const auto& [name, rows] : parts) {
      const std::string suffix = std::string(name) + ".bias";
      const bool present = by_name_.contains(block + suffix) ||
                           (!block.empty() && by_name_.contains("blk.0." + suffix));
      const auto values = present ? floats(block + suffix, rows) : std::vector<float>(rows);
      stacked.insert(stacked.end(), values.begin(), values.end());
      any |= present;
    }
    return any ? upload(stacked) : Buffer{};
  }

  Buffer vector(const std::string& name, int64_t size) { return upload(floats(name, size)); }

  std::vector<float> floats(const std::string& name, int64_t size) {
    std::vector<float> values = dequantize(take(name, {size}).read());
    check(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }),
          "tensor {} holds a value that is not finite", name);
    return values;
  }

  Buffer upload(std::span<const float> values) {
    if (device_ == nullptr) return {};
    Buffer buffer = device_->allocate(DType::F32, 1, std::ssize(values));
    device_->upload(buffer, std::as_bytes(values));
    nbytes_ += values.size_bytes();
    return buffer;
  }

  const Checkpoint& checkpoint_;
  const DecoderSettings& settings_;
  const Device* device_;
  std::unordered_map<std::string_view, const CheckpointTensor*> by_name_;
  std::unordered_set<std::string> used_;
  size_t nbytes_ = 0;
};

}  // namespace

DecoderWeights load_decoder_weights(const Checkpoint& checkpoint, const DecoderSettings& settings,
                                    const Device& device) {
  Loader(checkpoint, settings, nullptr).walk();
  return Loader(checkpoint, settings, &device).walk();
}

}  // namespace packdot
