#include "models/flux/vae_ops.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/math.h"

namespace packdot::flux {
namespace {

/// Lists ops over a few slots of memory. With none yet, it finds how large each must be.
class Builder {
 public:
  Builder(const VaeConfig& config, const VaeLayers& layers, int64_t height, int64_t width,
          std::vector<Buffer> memory = {})
      : config_(config),
        layers_(layers),
        type_(layers.at("decoder.conv_in").taps.preferred_input()),
        height_(height),
        width_(width),
        pass_{.memory = std::move(memory)} {}

  void trunk() {
    pass_.input = x_ = take(kFirst, config_.latent_channels, DType::F32);
    advance(convolution("decoder.post_quant_conv", x_, other()));
    advance(convolution("decoder.conv_in", x_, other()));
    block("decoder.mid.block_1");
    attention("decoder.mid.attn_1");
    block("decoder.mid.block_2");
  }

  void levels() {
    pass_.input = x_ = take(kFirst, config_.widths.front(), type_);
    for (int level = 0; level < config_.levels(); ++level) {
      const std::string name = config_.level_name(level);
      for (int i = 0; i < config_.blocks; ++i) block(fmt::format("{}.block.{}", name, i));
      if (level + 1 < config_.levels()) upsample(name + ".upsample.conv");
    }
    Convolution last = convolution("decoder.conv_out", x_, other());
    last.y = take(other(), last.y.cols, DType::F32);
    advance(activated("decoder.norm_out", std::move(last)));
  }

  std::vector<Buffer> allocate(const Device& device) const {
    std::vector<Buffer> memory;
    for (const int64_t size : sizes_) memory.push_back(device.allocate(DType::U8, 1, size));
    return memory;
  }

  VaePass finish() && {
    pass_.output = x_;
    return std::move(pass_);
  }

 private:
  /// x is in the first or the second.
  enum Slot : uint8_t { kFirst, kSecond, kHidden, kKeys, kValues, kSlots };

  Slot other() const { return slot_ == kFirst ? kSecond : kFirst; }

  Tensor take(Slot slot, int64_t channels, DType type) {
    sizes_[slot] = std::max(sizes_[slot], height_ * width_ * channels * size_of(type));
    return {pass_.memory.empty() ? nullptr : pass_.memory[slot].tensor().memory, type,
            height_ * width_, channels};
  }

  Convolution convolution(const std::string& name, const Tensor& x, Slot to) {
    const VaeLayer& layer = layers_.at(name);
    return {.x = x,
            .width = width_,
            .weights = layer.taps,
            .y = take(to, layer.taps.rows(), type_),
            .bias = layer.bias};
  }

  Tensor add(Convolution op) {
    return std::get<Convolution>(pass_.ops.emplace_back(std::move(op))).y;
  }

  /// For an op that writes to the other slot.
  void advance(Convolution op) {
    x_ = add(std::move(op));
    slot_ = other();
  }

  Tensor measure(const std::string& norm, const Tensor& x) {
    const VaeLayer& layer = layers_.at(norm);
    pass_.ops.emplace_back(
        GroupNormFactors{x, layer.gains, layer.bias, layer.factors, config_.groups});
    return layer.factors;
  }

  Convolution activated(const std::string& norm, Convolution op) {
    op.factors = measure(norm, op.x);
    op.silu = true;
    return op;
  }

  void add_to_x(Convolution op) {
    op.residual = op.y;
    add(std::move(op));
  }

  void block(const std::string& name) {
    const Tensor hidden =
        add(activated(name + ".norm1", convolution(name + ".conv1", x_, kHidden)));
    if (hidden.cols != x_.cols) advance(convolution(name + ".nin_shortcut", x_, other()));
    add_to_x(activated(name + ".norm2", convolution(name + ".conv2", hidden, slot_)));
  }

  void attention(const std::string& name) {
    const Tensor factors = measure(name + ".norm", x_);
    const auto project = [&](const char* part, Slot to) {
      Convolution op = convolution(name + part, x_, to);
      op.factors = factors;
      return add(std::move(op));
    };
    const WideAttention op = {project(".q", kHidden), project(".k", kKeys), project(".v", kValues),
                              take(other(), x_.cols, type_)};
    pass_.ops.emplace_back(op);
    add_to_x(convolution(name + ".proj_out", op.y, slot_));
  }

  void upsample(const std::string& name) {
    height_ *= 2;
    width_ *= 2;
    Convolution op = convolution(name, x_, other());
    op.width /= 2;
    op.upsample = true;
    advance(std::move(op));
  }

  const VaeConfig& config_;
  const VaeLayers& layers_;
  DType type_;
  int64_t height_;
  int64_t width_;
  VaePass pass_;
  std::array<int64_t, kSlots> sizes_{};
  Tensor x_;
  Slot slot_ = kFirst;
};

VaePass build(void (Builder::*walk)(), const Device& device, const VaeConfig& config,
              const VaeLayers& layers, int height, int width) {
  Builder measuring(config, layers, height, width);
  (measuring.*walk)();
  Builder builder(config, layers, height, width, measuring.allocate(device));
  (builder.*walk)();
  return std::move(builder).finish();
}

}  // namespace

VaePass vae_trunk(const Device& device, const VaeConfig& config, const VaeLayers& layers,
                  int height, int width) {
  return build(&Builder::trunk, device, config, layers, height, width);
}

VaePass vae_levels(const Device& device, const VaeConfig& config, const VaeLayers& layers,
                   int height, int width) {
  return build(&Builder::levels, device, config, layers, height, width);
}

int reach_of_levels(const VaeConfig& config) {
  // Each 3×3 convolution reaches one pixel of its level. This counts them back from conv_out.
  int64_t reach = 1 + 2 * config.blocks;
  for (int level = config.levels() - 1; level > 0; --level)
    reach = ceil_div(reach + 1, 2) + 2 * config.blocks;
  return static_cast<int>(reach);
}

}  // namespace packdot::flux
