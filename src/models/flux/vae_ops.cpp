#include "models/flux/vae_ops.h"

#include <algorithm>
#include <array>

#include "runtime/transfer.h"

namespace packdot::flux {
namespace {

constexpr int64_t kTaps = 9;
/// Pixels times channels that a downsampling layer writes at a time. That fills a large GPU, and
/// what it reads fits the smallest binding of WebGPU.
constexpr int64_t kBandValues = 1 << 22;

/// The pixels under the kernel for each output of a stride of 2. Only the right and the bottom are
/// padded, with indices that GatherRows finds outside its input.
std::vector<int32_t> strided_windows(PixelGrid outputs) {
  const int64_t width = 2 * outputs.width;
  std::vector<int32_t> indices;
  indices.reserve(outputs.pixels() * kTaps);
  for (int64_t row = 0; row < 2 * outputs.height; row += 2) {
    for (int64_t col = 0; col < width; col += 2) {
      for (int64_t tap = 0; tap < kTaps; ++tap) {
        const int64_t x = col + tap % 3;
        indices.push_back(x < width ? static_cast<int32_t>((row + tap / 3) * width + x) : -1);
      }
    }
  }
  return indices;
}

/// Lists ops over a few slots of memory. With none yet, it finds how large each must be.
class Builder {
 public:
  Builder(const Device& device, const VaeWeights& weights, std::span<const VaeLayer> layers,
          PixelGrid grid, DType input, std::vector<Buffer> slots = {})
      : device_(device), weights_(weights), grid_(grid), pass_{.slots = std::move(slots)} {
    pass_.input = x_ = take(kFirst, grid.pixels(), layers.front().inputs, input);
    for (const VaeLayer& layer : layers) add_layer(layer.kind, layer.name);
  }

  std::vector<Buffer> allocate() const {
    std::vector<Buffer> slots;
    for (const int64_t size : sizes_)
      slots.push_back(size > 0 ? device_.allocate(DType::U8, 1, size) : Buffer());
    return slots;
  }

  VaePass finish() && {
    pass_.output = {std::make_shared<Buffer>(pass_.slots[slot_]), x_};
    pass_.output_grid = grid_;
    return std::move(pass_);
  }

 private:
  /// x is in the first or the second.
  enum Slot : uint8_t { kFirst, kSecond, kHidden, kKeys, kValues, kSlots };

  void add_layer(VaeLayer::Kind kind, const std::string& name) {
    switch (kind) {
      case VaeLayer::Kind::Pointwise: return advance(in_floats(name));
      case VaeLayer::Kind::Input: return advance(convolution(name, x_, other()));
      case VaeLayer::Kind::Residual: return residual(name);
      case VaeLayer::Kind::Attention: return attention(name);
      case VaeLayer::Kind::Upsample: return upsample(name);
      case VaeLayer::Kind::Downsample: return downsample(name);
      case VaeLayer::Kind::Output:
        return advance(activated(name + ".norm_out", in_floats(name + ".conv_out")));
    }
  }

  Slot other() const { return slot_ == kFirst ? kSecond : kFirst; }

  Tensor take(Slot slot, int64_t pixels, int64_t channels, DType type) {
    sizes_[slot] = std::max(sizes_[slot], pixels * channels * size_of(type));
    return {pass_.slots.empty() ? nullptr : pass_.slots[slot].tensor().memory, type, pixels,
            channels};
  }

  Convolution convolution(const std::string& name, const Tensor& x, Slot to) {
    const VaeWeights::Part& part = weights_.parts.at(name);
    return {.x = x,
            .width = grid_.width,
            .weights = part.taps,
            .y = take(to, grid_.pixels(), part.taps.rows(), weights_.activations),
            .bias = part.bias};
  }

  Convolution in_floats(const std::string& name) {
    Convolution op = convolution(name, x_, other());
    op.y = take(other(), op.y.rows, op.y.cols, DType::F32);
    return op;
  }

  Tensor add(Convolution op) {
    return std::get<Convolution>(pass_.ops.emplace_back(std::move(op))).y;
  }

  /// For a result in the other slot.
  void advance(const Tensor& y) {
    x_ = y;
    slot_ = other();
  }
  void advance(Convolution op) { advance(add(std::move(op))); }

  Tensor measure(const std::string& norm, const Tensor& x) {
    const VaeWeights::Part& part = weights_.parts.at(norm);
    pass_.ops.emplace_back(
        GroupNormFactors{x, part.gains, part.bias, part.factors, weights_.groups});
    return part.factors;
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

  void residual(const std::string& name) {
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
                              take(other(), x_.rows, x_.cols, x_.type)};
    pass_.ops.emplace_back(op);
    add_to_x(convolution(name + ".proj_out", op.y, slot_));
  }

  void upsample(const std::string& name) {
    grid_ = {2 * grid_.height, 2 * grid_.width};
    Convolution op = convolution(name, x_, other());
    op.width /= 2;
    op.upsample = true;
    advance(std::move(op));
  }

  /// By im2col: the windows of a band of rows are gathered, and are then the pixels of a 1×1
  /// convolution. Every band has the same indices.
  void downsample(const std::string& name) {
    const PixelGrid fine = std::exchange(grid_, {grid_.height / 2, grid_.width / 2});
    const int64_t band =
        std::clamp<int64_t>(kBandValues / (grid_.width * x_.cols), 1, grid_.height);
    const Convolution whole = convolution(name, x_, other());
    const Tensor windows = take(kHidden, band * grid_.width * kTaps, x_.cols, x_.type);
    if (pass_.slots.empty()) return advance(whole.y);

    const Tensor indices =
        pass_.indices.emplace_back(to_device(device_, strided_windows({band, grid_.width})));
    for (int64_t row = 0; row < grid_.height; row += band) {
      const int64_t pixels = std::min(band, grid_.height - row) * grid_.width;
      const int64_t reach = std::min(2 * band + 1, fine.height - 2 * row);
      pass_.ops.emplace_back(GatherRows{x_.slice_rows(2 * row * fine.width, reach * fine.width),
                                        indices.slice_cols(0, pixels * kTaps),
                                        windows.slice_rows(0, pixels * kTaps)});
      Convolution op = whole;
      op.x = {windows.memory, windows.type, pixels, kTaps * windows.cols};
      op.y = whole.y.slice_rows(row * grid_.width, pixels);
      add(std::move(op));
    }
    advance(whole.y);
  }

  const Device& device_;
  const VaeWeights& weights_;
  PixelGrid grid_;
  VaePass pass_;
  std::array<int64_t, kSlots> sizes_{};
  Tensor x_;
  Slot slot_ = kFirst;
};

}  // namespace

VaePass vae_pass(const Device& device, const VaeWeights& weights, std::span<const VaeLayer> layers,
                 PixelGrid grid, DType input, std::vector<Buffer> slots) {
  if (slots.empty()) slots = Builder(device, weights, layers, grid, input).allocate();
  return Builder(device, weights, layers, grid, input, std::move(slots)).finish();
}

}  // namespace packdot::flux
