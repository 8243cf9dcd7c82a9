#include "check_cases.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <random>

#include "bench.h"
#include "packdot/kv_cache.h"
#include "support.h"

namespace packdot::cli {
namespace {

using enum DType;
using Values = std::vector<float>;

// Each is about ten deviations of the coarsest rounding that docs/architecture.md allows.
constexpr double kInt8Bound = 0.1;
constexpr double kBf16Bound = 0.04;
constexpr double kF16Bound = 0.01;

/// Makes the operands of a case, and keeps them.
class Stage {
 public:
  explicit Stage(const Device& device) : device_(device) {}

  Values draw(int64_t count, float low, float high) {
    Values values(count);
    std::uniform_real_distribution<float> uniform(low, high);
    std::ranges::generate(values, [&] { return uniform(random_); });
    return values;
  }
  Tensor floats(const Values& values, int64_t rows = 1) {
    const Tensor tensor =
        held_.emplace_back(device_.allocate(F32, rows, std::ssize(values) / rows));
    device_.upload(tensor, std::as_bytes(std::span(values)));
    return tensor;
  }
  Tensor random(int64_t rows, int64_t cols, float low = -1, float high = 1) {
    return floats(draw(rows * cols, low, high), rows);
  }
  Norm norm(int64_t size) { return {random(1, size, 0.5F, 1.5F)}; }
  Tensor output(int64_t rows, int64_t cols) { return floats(Values(rows * cols, NAN), rows); }
  Tensor indices(const std::vector<int32_t>& values, int64_t rows = 1) {
    return held_.emplace_back(upload_indices(device_, values, rows));
  }

  template <class T = float>
  Values read(const Tensor& tensor) const {
    std::vector<T> values(tensor.rows * tensor.cols);
    device_.download(tensor, std::as_writable_bytes(std::span(values)));
    return {values.begin(), values.end()};
  }
  /// As a model runs it.
  Values run(const auto& op) const {
    device_.record({op}).run();
    return read(op.y);
  }

 private:
  const Device& device_;
  std::vector<Buffer> held_;
  std::minstd_rand random_;
};

Values linear(const Device& device, Format format, int64_t tokens) {
  constexpr int64_t kRows = 256, kCols = 1024;
  Stage stage(device);
  return stage.run(Linear{.x = stage.random(tokens, kCols),
                          .weights = device.load(random_matrix(format, kRows, kCols, 1)),
                          .y = stage.output(tokens, kRows),
                          .norm = stage.norm(kCols),
                          .activations = Activations::Int8Allowed});
}

/// A GPU may flush such f16 values to zero.
Values subnormal_scales(const Device& device) {
  constexpr int64_t kRows = 64, kCols = 512;
  Stage stage(device);
  const Values weights = stage.draw(kRows * kCols, -0.02F, 0.02F);
  return stage.run(Linear{.x = stage.random(1, kCols),
                          .weights = device.load(quantize(weights, kRows, kCols, Format::Q6_K)),
                          .y = stage.output(1, kRows)});
}

Values experts(const Device& device, int64_t tokens) {
  constexpr int kExperts = 8, kChosen = 2;
  constexpr int64_t kWidth = 512, kHidden = 256;
  Stage stage(device);
  const auto stack = [&](int64_t rows, int64_t cols) {
    return device.load({{random_matrix(Format::Q4_K, kExperts * rows, cols, rows)}},
                       {.experts = kExperts});
  };
  const Route route = {.x = stage.random(tokens, kWidth),
                       .weights = stage.random(kExperts, kWidth, -0.1F, 0.1F),
                       .experts = stage.indices(std::vector<int32_t>(tokens * kChosen), tokens),
                       .shares = stage.output(tokens, kChosen)};
  return stage.run(Experts{.x = route.x,
                           .gate_up = stack(2 * kHidden, kWidth),
                           .down = stack(kWidth, kHidden),
                           .experts = route.experts,
                           .shares = route.shares,
                           .y = stage.output(tokens, kWidth),
                           .route = route});
}

/// A prompt and then a step.
Values attention(const Device& device, int head_size, const char* preset) {
  constexpr int kHeads = 8, kKvHeads = 2, kPrompt = 330;
  Stage stage(device);
  KvCache cache(device,
                {.heads = kHeads, .kv_heads = kKvHeads, .head_size = head_size, .context = 512},
                kv_preset(preset));
  Values results;
  for (const int32_t tokens : {kPrompt, 1}) {
    const auto heads = [&](int64_t count) {
      return stage.random(tokens, count * head_size, -2, 2);
    };
    const KvLayerPass pass = {0, heads(kHeads), heads(kKvHeads), heads(kKvHeads),
                              stage.output(tokens, int64_t{kHeads} * head_size)};
    cache.advance({&tokens, 1});
    cache.attend(pass);
    std::ranges::copy(stage.read(pass.y), std::back_inserter(results));
  }
  return results;
}

Values rope(const Device& device) {
  constexpr int64_t kSize = 128;
  Stage stage(device);
  Values frequencies(kSize / 2);
  for (size_t j = 0; j < frequencies.size(); ++j)
    frequencies[j] = std::exp2(-0.3F * static_cast<float>(j));
  const QkNormRope op = {.q = stage.random(4, 8 * kSize),
                         .positions = stage.indices({0, 1, 4095, 131071}),
                         .frequencies = stage.floats(frequencies),
                         .q_norm = stage.norm(kSize)};
  device.run(op);
  return stage.read(op.q);
}

/// A prompt, and then a step from its state.
Values delta_net(const Device& device) {
  constexpr int64_t kHeads = 4, kKeyHeads = 2, kSize = 128;
  constexpr int64_t kChannels = (2 * kKeyHeads + kHeads) * kSize;
  Stage stage(device);
  const Tensor states = stage.output(1, delta_state_floats(kHeads, kSize));
  Values results;
  for (const int32_t tokens : {70, 1}) {
    const DeltaNet op = {.qkv = stage.random(tokens, kChannels),
                         .z = stage.random(tokens, kHeads * kSize),
                         .b = stage.random(tokens, kHeads),
                         .a = stage.random(tokens, kHeads),
                         .taps = stage.random(DeltaNet::kTaps, kChannels),
                         .rates = stage.random(1, kHeads, -0.5F, 0),
                         .a_bias = stage.random(1, kHeads),
                         .norm = stage.norm(kSize),
                         .y = stage.output(tokens, kHeads * kSize),
                         .query_starts = stage.indices({0, tokens}),
                         .states = states,
                         .sources = stage.indices({results.empty() ? -1 : 0}),
                         .targets = stage.indices({0})};
    std::ranges::copy(stage.run(op), std::back_inserter(results));
  }
  return results;
}

Values sample(const Device& device) {
  const std::vector<SampleSettings> settings = {
      {},
      {.scale = 1.5F, .uniform = 1U << 30},
      {.scale = 2, .top_k = 40, .top_p = 0.9F, .min_p = 0.05F, .uniform = 3U << 30}};
  const int64_t rows = std::ssize(settings);
  Stage stage(device);
  const Buffer rules = device.allocate(I32, rows, sizeof(SampleSettings) / sizeof(int32_t));
  device.upload(rules, std::as_bytes(std::span(settings)));
  const Sample op = {stage.random(rows, 50000, -8, 8), rules, stage.indices({-1, -1, -1})};
  device.run(op);
  return stage.read<int32_t>(op.tokens);
}

Values convolution(const Device& device) {
  constexpr int64_t kSide = 24, kChannels = 64;
  Stage stage(device);
  return stage.run(
      Convolution{.x = stage.random(kSide * kSide, kChannels),
                  .width = kSide,
                  .weights = device.load(random_matrix(Format::BF16, kChannels, 9 * kChannels, 1)),
                  .y = stage.output(kSide * kSide, kChannels),
                  .silu = true});
}

}  // namespace

std::vector<CheckCase> check_cases() {
  std::vector<CheckCase> cases;
  const auto add = [&](std::string name, double bound, auto run, auto... arguments) {
    cases.push_back(
        {std::move(name), bound, [=](const Device& device) { return run(device, arguments...); }});
  };
  for (const char* type : {"q4_k", "q6_k", "q2_k", "q8_0", "q2_0", "q1_0", "iq2_xxs", "mxfp4",
                           "w8a8", "bf16", "f16"}) {
    const Format format = parse_format(type);
    const double bound = format == Format::F16    ? kF16Bound
                         : format == Format::BF16 ? kBf16Bound
                                                  : kInt8Bound;
    for (const int tokens : {1, 12, 150})
      add(fmt::format("linear, {}, M = {}", type, tokens), bound, linear, format, tokens);
  }
  add("linear, subnormal scales", kInt8Bound, subnormal_scales);
  // Two products round in turn.
  for (const int tokens : {1, 12, 150})
    add(fmt::format("experts, M = {}", tokens), 2 * kInt8Bound, experts, tokens);
  for (const int size : {64, 128, 256})
    add(fmt::format("attention, f16, heads of {}", size), kF16Bound, attention, size, "f16");
  add("attention, compact, heads of 128", kF16Bound, attention, 128, "compact");
  add("RoPE", kF16Bound, rope);
  // Its state carries the rounding of earlier tokens.
  add("DeltaNet", 4 * kF16Bound, delta_net);
  add("sampling", 0, sample);
  add("convolution", kBf16Bound, convolution);
  return cases;
}

}  // namespace packdot::cli
