#include "models/flux/vae_strips.h"

#include <algorithm>
#include <cmath>

#include "core/interrupt.h"
#include "runtime/transfer.h"

namespace packdot::flux {
namespace {

/// Rows of the input that two convolutions reach, or three after an upsampling. It is even, so that
/// a stride of 2 keeps its phase.
constexpr int64_t kHalo = 2;

/// Joins what a norm has measured on parts of a picture.
class NormMoments {
 public:
  explicit NormMoments(int64_t channels) : sums_(channels), squares_(channels) {}

  /// `factors` are those for a gain of 1 and no bias. The variance that they imply includes the
  /// norm's epsilon, and so does the joined one.
  void add(std::span<const float> factors, int64_t pixels) {
    const auto weight = static_cast<double>(pixels);
    pixels_ += weight;
    for (size_t c = 0; c < sums_.size(); ++c) {
      const double deviation = 1.0 / factors[c];
      const double mean = -factors[sums_.size() + c] * deviation;
      sums_[c] += weight * mean;
      squares_[c] += weight * (deviation * deviation + mean * mean);
    }
  }

  /// As GroupNormFactors::y.
  std::vector<float> factors(std::span<const float> gains, std::span<const float> bias) const {
    std::vector<float> result(2 * sums_.size());
    for (size_t c = 0; c < sums_.size(); ++c) {
      const double mean = sums_[c] / pixels_;
      const double scale = gains[c] / std::sqrt(squares_[c] / pixels_ - mean * mean);
      result[c] = static_cast<float>(scale);
      result[sums_.size() + c] = static_cast<float>(bias[c] - mean * scale);
    }
    return result;
  }

 private:
  std::vector<double> sums_;
  std::vector<double> squares_;
  double pixels_ = 0;
};

class StripRunner {
 public:
  StripRunner(const Device& device, const VaeWeights& weights, std::span<const VaeLayer> layers,
              FeatureMap x, int64_t rows)
      : device_(device),
        weights_(weights),
        layers_(layers),
        x_(std::move(x)),
        rows_(rows),
        tallest_(pass_over(std::min(rows + 2 * kHalo, x_.grid.height), {})) {}

  FeatureMap run() && {
    for (size_t i = 0; i < tallest_.ops.size(); ++i) {
      if (std::holds_alternative<GroupNormFactors>(tallest_.ops[i])) measure(i);
    }
    FeatureMap y = {{0, tallest_.output_grid.width}};
    for (int64_t first = 0; first < x_.grid.height; first += rows_) {
      const Window window = run_window(first, SIZE_MAX);
      const Tensor own = window.own(window.pass.output);
      Buffer strip = device_.allocate(own.type, own.rows, own.cols);
      device_.run(WeightedSum{own, strip});
      device_.synchronize();
      y.strips.push_back(
          {y.grid.height, y.grid.height + own.rows / y.grid.width, std::move(strip)});
      y.grid.height = y.strips.back().end;
      while (x_.strips.size() > 1 && x_.strips.front().end <= first + rows_ - kHalo)
        x_.strips.pop_front();
    }
    return y;
  }

 private:
  /// A strip with its halo, in rows of the input.
  struct Window {
    VaePass pass;
    int64_t height;
    int64_t above;  ///< the halo's rows before the strip
    int64_t rows;   ///< the strip's

    /// The strip's pixels among the window's, at any resolution.
    Tensor own(const Tensor& all) const {
      return all.slice_rows(all.rows * above / height, all.rows * rows / height);
    }
  };

  VaePass pass_over(int64_t height, std::vector<Buffer> slots) const {
    return vae_pass(device_, weights_, layers_, {height, x_.grid.width}, x_.type(),
                    std::move(slots));
  }

  /// Queues the first ops, but for the norms, whose factors are the whole picture's already.
  Window run_window(int64_t first, size_t ops) const {
    poll_interrupt();
    const int64_t top = std::max<int64_t>(first - kHalo, 0);
    const int64_t height = std::min(first + rows_ + kHalo, x_.grid.height) - top;
    Window window = {pass_over(height, tallest_.slots), height, first - top,
                     std::min(rows_, x_.grid.height - first)};
    x_.copy_rows(device_, top, window.pass.input);
    for (const Op& op : std::span(window.pass.ops).first(std::min(ops, window.pass.ops.size()))) {
      if (!std::holds_alternative<GroupNormFactors>(op)) device_.run(op);
    }
    return window;
  }

  void measure(size_t index) const {
    const auto& norm = std::get<GroupNormFactors>(tallest_.ops[index]);
    const Buffer ones = to_device(device_, std::vector(norm.x.cols, 1.0F));
    const Buffer zeros = to_device(device_, std::vector(norm.x.cols, 0.0F));
    NormMoments moments(norm.x.cols);
    for (int64_t first = 0; first < x_.grid.height; first += rows_) {
      const Window window = run_window(first, index);
      const Tensor own = window.own(std::get<GroupNormFactors>(window.pass.ops[index]).x);
      device_.run(GroupNormFactors{own, ones, zeros, norm.y, norm.groups, norm.eps});
      moments.add(to_host(device_, norm.y), own.rows);
    }
    const std::vector<float> factors =
        moments.factors(to_host(device_, norm.weight), to_host(device_, norm.bias));
    device_.upload(norm.y, std::as_bytes(std::span(factors)));
  }

  const Device& device_;
  const VaeWeights& weights_;
  std::span<const VaeLayer> layers_;
  FeatureMap x_;
  int64_t rows_;
  VaePass tallest_;  ///< whose slots every window uses
};

}  // namespace

void FeatureMap::copy_rows(const Device& device, int64_t first, const Tensor& to) const {
  const int64_t width = grid.width;
  for (const Strip& strip : strips) {
    const int64_t from = std::max(first, strip.first);
    const int64_t pixels = (std::min(first + to.rows / width, strip.end) - from) * width;
    if (pixels <= 0) continue;
    device.run(WeightedSum{strip.pixels.tensor().slice_rows((from - strip.first) * width, pixels),
                           to.slice_rows((from - first) * width, pixels)});
  }
}

FeatureMap run_in_strips(const Device& device, const VaeWeights& weights,
                         std::span<const VaeLayer> layers, FeatureMap x, int64_t rows) {
  return StripRunner(device, weights, layers, std::move(x), rows).run();
}

}  // namespace packdot::flux
