#include "models/flux/weights.h"

#include <numeric>
#include <optional>

#include "formats/catalog.h"
#include "formats/rotated.h"
#include "io/flux/parts.h"
#include "io/input_file.h"
#include "io/recipe.h"
#include "models/cache_scale.h"
#include "models/flux/fingerprint.h"
#include "models/flux/linear_type.h"
#include "models/flux/precision.h"
#include "models/tensor_index.h"
#include "models/weights_budget.h"
#include "ops/op.h"
#include "runtime/transfer.h"

namespace packdot::flux {
namespace {

constexpr int kWidestRotation = 256;

class Loader {
 public:
  Loader(const Checkpoint& checkpoint, const DenoiserConfig& config, const Device& device,
         const DenoiserOptions& options)
      : checkpoint_(checkpoint),
        index_(checkpoint),
        config_(config),
        device_(device),
        options_(options),
        halves_(multiplies_halves(device)) {}

  size_t nbytes() const { return nbytes_; }

  /// Walks the layers without reading them.
  WeightsBudget measure() && {
    budget_.emplace();
    load();
    if (options_.warn && options_.rotate && !rotates_)
      options_.warn("--rotate does nothing without w8a8");
    if (options_.warn && options_.quantize.group != QuantizeOptions().group && !groups_) {
      options_.warn("--group does nothing without q4_zp, w4a16 or w4a8");
    }
    return *budget_;
  }

  TransformerWeights load() {
    using enum LinearGroup;
    TransformerWeights weights = {
        .image_input = layer("img_in", Ends),
        .text_input = layer("txt_in", Ends),
        .time_input = layer("time_in.in_layer", Conditioning),
        .time_output = layer("time_in.out_layer", Conditioning),
        .double_modulation = {layer("double_stream_modulation_txt.lin", Conditioning),
                              layer("double_stream_modulation_img.lin", Conditioning)},
        .single_modulation = layer("single_stream_modulation.lin", Conditioning),
        .final_modulation = layer("final_layer.adaLN_modulation.1", Conditioning),
        .output = layer("final_layer.linear", Ends)};
    for (int i = 0; i < config_.double_blocks; ++i) {
      weights.double_blocks.push_back(double_block(fmt::format("double_blocks.{}", i)));
    }
    for (int i = 0; i < config_.single_blocks; ++i) {
      weights.single_blocks.push_back(single_block(fmt::format("single_blocks.{}", i)));
    }
    if (halves_) weights.qkv_type = DType::F16;  // as attention takes them
    weights.nbytes = nbytes_;
    if (!budget_ && !options_.text_cache.empty()) {
      weights.text_input_identity = identity("txt_in", Ends);
    }
    return weights;
  }

 private:
  /// How a stored matrix becomes a Layer.
  struct Conversion {
    const CheckpointTensor* source;
    LinearType type;
    int rotation;
  };

  /// A Layer on the host. It has no parts while measuring.
  struct Rows {
    Conversion how;
    std::vector<PackedMatrix> parts;
  };

  /// The streams attend to each other's values, and so share a scale.
  std::array<BlockWeights, 2> double_block(const std::string& name) {
    Rows text = read(name + ".txt_attn.qkv", LinearGroup::Double);
    Rows image = read(name + ".img_attn.qkv", LinearGroup::Double);
    const float scale = fit_values({&text, &image});
    return {stream(name + ".txt", text, scale), stream(name + ".img", image, scale)};
  }

  BlockWeights stream(const std::string& name, const Rows& qkv, float value_scale) {
    return {.qkv = upload(qkv),
            .value_scale = value_scale,
            .q_norm = norm(name + "_attn.norm.query_norm"),
            .k_norm = norm(name + "_attn.norm.key_norm"),
            .attention_output = layer(name + "_attn.proj", LinearGroup::Double),
            .mlp = layer(name + "_mlp.0", LinearGroup::Double),
            .output = layer(name + "_mlp.2", LinearGroup::Double)};
  }

  /// The parts of linear1 may differ in type, and only the second ends in SwiGLU.
  BlockWeights single_block(const std::string& name) {
    const int64_t qkv_rows = int64_t{3} * config_.width;
    Rows qkv = read(name + ".linear1", LinearGroup::SingleQkv, 0, qkv_rows);
    const float value_scale = fit_values({&qkv});
    return {.qkv = upload(qkv),
            .value_scale = value_scale,
            .q_norm = norm(name + ".norm.query_norm"),
            .k_norm = norm(name + ".norm.key_norm"),
            .mlp = layer(name + ".linear1", LinearGroup::SingleMlp, qkv_rows,
                         int64_t{2} * config_.mlp_width),
            .output = layer(name + ".linear2", LinearGroup::SingleOutput)};
  }

  Conversion conversion(const std::string& name, LinearGroup group) const {
    const CheckpointTensor* source = checkpoint_.find(name + ".weight");
    const LinearType type = linear_type(options_.types, group, *source);
    if (type.format != Format::W8A8) return {source, type, 0};
    if (const auto* copy = checkpoint_.find(source->name + kInt8Copy)) source = copy;
    return {source, type,
            options_.rotate ? static_cast<int>(std::gcd(source->shape[1], kWidestRotation)) : 0};
  }

  Layer layer(const std::string& name, LinearGroup group, int64_t first = 0, int64_t count = 0) {
    return upload(read(name, group, first, count));
  }

  /// With no `count`, all rows.
  Rows read(const std::string& name, LinearGroup group, int64_t first = 0, int64_t count = 0) {
    const Conversion how = conversion(name, group);
    return about("tensor " + how.source->name, [&]() -> Rows {
      if (budget_) {
        count_layer(how, count);
        return {how};
      }
      PackedMatrix matrix = how.source->read();
      if (count > 0) matrix = slice_rows(matrix, first, count, options_.quantize.threads);
      if (matrix.format != how.type.format || how.rotation > 0) {
        if (!options_.quantize.force) check_trained_for(matrix, how.type.format);
        matrix = quantize_rotated(matrix, how.rotation, how.type.format, options_.quantize);
      }
      return {how, {std::move(matrix)}};
    });
  }

  /// Gives the rows that make values one multiplier that suits f16, and returns it. These models
  /// have single channels far above the rest, so every row is looked at.
  float fit_values(std::initializer_list<Rows*> streams) const {
    if (budget_) return 1;
    const int threads = options_.quantize.threads;
    const int64_t width = config_.width;
    const auto values_of = [&](const Rows* qkv) {
      return slice_rows(qkv->parts[0], 2 * width, width, threads);
    };
    std::vector<float> sizes;
    for (const Rows* qkv : streams) {
      std::ranges::copy(output_sizes(values_of(qkv), width, {}, threads),
                        std::back_inserter(sizes));
    }
    const float scale = cache_scale(std::move(sizes));
    if (scale == 1) return 1;
    for (Rows* qkv : streams) {
      qkv->parts = {slice_rows(qkv->parts[0], 0, 2 * width, threads), values_of(qkv)};
      qkv->parts[1].multiplier *= scale;
    }
    return scale;
  }

  Layer upload(const Rows& rows) {
    if (budget_) return {};
    const Conversion& how = rows.how;
    const Matrix weights = about("tensor " + how.source->name,
                                 [&] { return device_.load(rows.parts, {.finite = true}); });
    nbytes_ += weights.nbytes();
    // Rounding to bf16 adds little to rounding to int8, and halves the traffic.
    const bool narrow = halves_ && how.type.format == Format::W8A8;
    return {weights, how.type.activations, how.rotation,
            narrow ? DType::BF16 : weights.preferred_input()};
  }

  void count_layer(const Conversion& how, int64_t rows) {
    const std::vector<int64_t>& shape = how.source->shape;
    if (rows == 0) rows = shape[0];
    rotates_ |= how.rotation > 0;
    groups_ |= how.type.format == Format::Q4_ZP;
    budget_->count += rows * shape[1];
    if (how.source->type == format_info(how.type.format).name) {
      budget_->bytes += how.source->nbytes / shape[0] * rows;
      return;
    }
    const PackedSizes sizes = packed_sizes({.format = how.type.format,
                                            .rows = rows,
                                            .cols = shape[1],
                                            .group = options_.quantize.group});
    budget_->bytes += sizes.data + sizes.scales + sizes.zeros;
  }

  Buffer norm(const std::string& name) {
    if (budget_) return {};
    nbytes_ += config_.head_size * sizeof(float);
    return to_device(device_, index_.floats(name + ".scale", config_.head_size));
  }

  std::string identity(const std::string& name, LinearGroup group) const {
    const auto [source, type, rotation] = conversion(name, group);
    return fmt::format("{} as {} {} {} {}", fingerprint_of({source, 1}, true),
                       format_info(type.format).name, static_cast<int>(type.activations), rotation,
                       options_.quantize.group);
  }

  const Checkpoint& checkpoint_;
  TensorIndex index_;
  const DenoiserConfig& config_;
  const Device& device_;
  const DenoiserOptions& options_;
  bool halves_;
  size_t nbytes_ = 0;
  std::optional<WeightsBudget> budget_;  ///< only while measuring, as are the next two
  bool rotates_ = false;
  bool groups_ = false;
};

}  // namespace

TransformerWeights load_transformer(const Checkpoint& checkpoint, const DenoiserConfig& config,
                                    const Device& device, const DenoiserOptions& options) {
  const auto loader = [&] { return Loader(checkpoint, config, device, options); };
  const WeightsBudget budget = loader().measure();
  budget.check_room(device);
  return budget.spend(loader());
}

}  // namespace packdot::flux
