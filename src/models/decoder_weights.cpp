#include "models/decoder_weights.h"

#include <string>

#include "core/check.h"
#include "formats/quantizers.h"
#include "io/input_file.h"
#include "models/cache_scale.h"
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
    check(!index_.has("token_embd.bias"), "tensor token_embd.bias has no place in the model");
    weights.embedding = upload(read("", nullptr, {{"token_embd", s.vocabulary}}, s.width)).weights;
    for (int i = 0; i < s.layers; ++i) weights.layers.push_back(layer(fmt::format("blk.{}.", i)));
    const std::vector<Part> head = {{"output", s.vocabulary}};
    weights.head = index_.has("output.weight")
                       ? upload(read("", "output_norm", head, s.width))
                       : Projection{upload(index_.floats("output_norm.weight", s.width)),
                                    weights.embedding, upload(bias("", head))};
    weights.nbytes = nbytes_;
    index_.expect_no_others(fmt::format("a {} model of {} layers", s.architecture, s.layers));
    return weights;
  }

 private:
  /// A Projection's operands on the host. Without a device it has no matrices.
  struct Stored {
    std::vector<float> norm;
    std::vector<PackedMatrix> parts;
    std::vector<float> bias;  ///< of all the parts; empty if none has one
    std::string names;

    std::span<float> bias_of(size_t part) {
      int64_t first = 0;
      for (size_t i = 0; i < part; ++i) first += parts[i].rows;
      return bias.empty() ? std::span<float>() : std::span(bias).subspan(first, parts[part].rows);
    }
    /// Reading all rows would slow every load. An outlier among the others is an error in a run.
    std::vector<float> sizes(size_t part) {
      constexpr int kSamples = 16;
      std::vector<float> sizes = output_sizes(parts[part], kSamples, norm, 1);
      sizes.push_back(largest_magnitude(bias_of(part)));
      return sizes;
    }
    void scale(size_t part, float factor) {
      parts[part].multiplier *= factor;
      for (float& value : bias_of(part)) value *= factor;
    }
  };

  DecoderLayer layer(const std::string& block) {
    const DecoderSettings& s = settings_;
    const auto head_norm = [&](const char* name) {
      return s.qk_norm ? index_.floats(block + name, s.head_size) : std::vector<float>();
    };
    Stored qkv = read(block, "attn_norm",
                      {{"attn_q", s.q_width()}, {"attn_k", s.kv_width()}, {"attn_v", s.kv_width()}},
                      s.width);
    std::vector<float> q_norm = head_norm("attn_q_norm.weight");
    std::vector<float> k_norm = head_norm("attn_k_norm.weight");
    Stored output = read(block, nullptr, {{"attn_output", s.width}}, s.q_width());
    if (device_ != nullptr) fit_to_cache(qkv, q_norm, k_norm, output);
    return {.qkv = upload(std::move(qkv)),
            .q_norm = upload(q_norm),
            .k_norm = upload(k_norm),
            .output = upload(std::move(output)),
            .gate_up = upload(read(block, "ffn_norm",
                                   {{"ffn_gate", s.ffn_width}, {"ffn_up", s.ffn_width}}, s.width)),
            .down = upload(read(block, nullptr, {{"ffn_down", s.width}}, s.ffn_width))};
  }

  static void fit_to_cache(Stored& qkv, std::vector<float>& q_norm, std::vector<float>& k_norm,
                           Stored& output) {
    enum : uint8_t { kQ, kK, kV };
    const float keys = cache_scale(k_norm.empty() ? qkv.sizes(kK) : k_norm);
    for (float& weight : k_norm) weight *= keys;
    for (float& weight : q_norm) weight /= keys;
    if (k_norm.empty()) {
      qkv.scale(kK, keys);
      qkv.scale(kQ, 1 / keys);
    }
    const float values = cache_scale(qkv.sizes(kV));
    qkv.scale(kV, values);
    output.parts[0].multiplier /= values;
  }

  void load_rope(DecoderWeights& weights) {
    const RopeTable table = rope_of(index_, settings_);
    weights.rope_frequencies = upload(table.frequencies);
    weights.rope_magnitude = table.magnitude;
  }

  Stored read(const std::string& block, const char* norm, const std::vector<Part>& parts,
              int64_t cols) {
    Stored stored;
    if (norm != nullptr) stored.norm = index_.floats(block + norm + ".weight", cols);
    for (const auto& [name, rows] : parts) {
      const CheckpointTensor& tensor =
          index_.take(fmt::format("{}{}.weight", block, name), {rows, cols});
      stored.names += (stored.names.empty() ? "" : ", ") + tensor.name;
      if (device_ != nullptr) stored.parts.push_back(tensor.read());
    }
    stored.bias = bias(block, parts);
    return stored;
  }

  /// The parts are released as soon as they are repacked, and mapped pages with them.
  Projection upload(Stored&& given) {
    const Stored stored = std::move(given);
    if (device_ == nullptr) return {};
    const Matrix weights = about("tensor " + stored.names,
                                 [&] { return device_->load(stored.parts, {.finite = true}); });
    nbytes_ += weights.nbytes();
    return {upload(stored.norm), weights, upload(stored.bias)};
  }

  /// A bias is optional, but one that the first layer has cannot be missing from another.
  std::vector<float> bias(const std::string& block, const std::vector<Part>& parts) {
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
    return any ? stacked : std::vector<float>();
  }

  Buffer upload(const std::vector<float>& values) {
    if (device_ == nullptr || values.empty()) return {};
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
