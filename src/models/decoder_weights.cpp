#include "models/decoder_weights.h"

#include <string>

#include "core/check.h"
#include "io/input_file.h"
#include "models/tensor_index.h"
#include "models/weights_budget.h"
#include "runtime/transfer.h"

namespace packdot {
namespace {

/// One of the matrices that a Projection stacks.
struct Part {
  std::string_view name;
  int64_t rows;
};

RopeTable rope_of(TensorIndex& index, const DecoderSettings& settings) {
  RopeSettings rope = settings.rope;
  if (index.has("rope_freqs.weight")) {
    rope.divisors = index.floats("rope_freqs.weight", settings.head_size / 2);
  }
  return rope_table(rope);
}

/// Walks a decoder's tensors. With no device it only checks them, so that one description serves
/// both the quick refusal and the long load.
class Loader {
 public:
  Loader(const Checkpoint& checkpoint, const DecoderSettings& settings, const Device* device)
      : index_(checkpoint), settings_(settings), device_(device) {}

  size_t nbytes() const { return nbytes_; }

  DecoderWeights load() {
    const DecoderSettings& s = settings_;
    DecoderWeights weights;
    load_rope(weights);
    weights.embedding = matrix("", {{"token_embd", s.vocabulary}}, s.width);
    for (int i = 0; i < s.layers; ++i) weights.layers.push_back(layer(fmt::format("blk.{}.", i)));
    weights.head = {.norm = vector("output_norm.weight", s.width),
                    .weights = index_.has("output.weight")
                                   ? matrix("", {{"output", s.vocabulary}}, s.width)
                                   : weights.embedding,
                    .bias = bias("", {{"output", s.vocabulary}})};
    weights.nbytes = nbytes_;
    index_.expect_no_others(fmt::format("a {} model of {} layers", s.architecture, s.layers));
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
    const RopeTable table = rope_of(index_, settings_);
    weights.rope_frequencies = upload(table.frequencies);
    weights.rope_magnitude = table.magnitude;
  }

  /// The parts are released as soon as they are repacked, and mapped pages with them.
  Matrix matrix(const std::string& block, const std::vector<Part>& parts, int64_t cols) {
    std::vector<PackedMatrix> packed;
    std::string names;
    for (const auto& [name, rows] : parts) {
      const CheckpointTensor& tensor =
          index_.take(fmt::format("{}{}.weight", block, name), {rows, cols});
      names += (names.empty() ? "" : ", ") + tensor.name;
      if (device_ != nullptr) packed.push_back(tensor.read());
    }
    if (device_ == nullptr) return {};
    Matrix loaded =
        about("tensor " + names, [&] { return device_->load(packed, {.finite = true}); });
    nbytes_ += loaded.nbytes();
    return loaded;
  }

  /// A bias is optional, but one that the first layer has cannot be missing from another.
  Buffer bias(const std::string& block, const std::vector<Part>& parts) {
    std::vector<float> stacked;
    bool any = false;
    for (const auto& [name, rows] : parts) {
      const std::string suffix = std::string(name) + ".bias";
      const bool present =
          index_.has(block + suffix) || (!block.empty() && index_.has("blk.0." + suffix));
      const auto values = present ? index_.floats(block + suffix, rows) : std::vector<float>(rows);
      stacked.insert(stacked.end(), values.begin(), values.end());
      any |= present;
    }
    return any ? upload(stacked) : Buffer{};
  }

  Buffer vector(const std::string& name, int64_t size) { return upload(index_.floats(name, size)); }

  Buffer upload(const std::vector<float>& values) {
    if (device_ == nullptr) return {};
    nbytes_ += values.size() * sizeof(float);
    return to_device(*device_, values);
  }

  TensorIndex index_;
  const DecoderSettings& settings_;
  const Device* device_;
  size_t nbytes_ = 0;
};

}  // namespace

void check_decoder_weights(const Checkpoint& checkpoint, const DecoderSettings& settings) {
  Loader(checkpoint, settings, nullptr).load();
}

RopeTable decoder_rope(const Checkpoint& checkpoint, const DecoderSettings& settings) {
  TensorIndex index(checkpoint);
  return rope_of(index, settings);
}

DecoderWeights load_decoder_weights(const Checkpoint& checkpoint, const DecoderSettings& settings,
                                    const Device& device) {
  check_decoder_weights(checkpoint, settings);
  WeightsBudget budget;
  for (const CheckpointTensor& tensor : checkpoint.tensors) {
    budget.count += element_count(tensor.shape);
    budget.bytes += tensor.nbytes;
  }
  return budget.spend(device, Loader(checkpoint, settings, &device));
}

}  // namespace packdot
