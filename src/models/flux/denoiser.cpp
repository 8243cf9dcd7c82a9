#include "packdot/denoiser.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/check.h"
#include "core/math.h"
#include "core/stopwatch.h"
#include "models/flux/checks.h"
#include "models/flux/linear_type.h"
#include "models/flux/sampling.h"
#include "models/flux/shapes.h"
#include "models/flux/text_cache.h"
#include "runtime/transfer.h"

namespace packdot {

using namespace flux;

void check_denoising(const DenoiserConfig& config, LatentGrid grid, const DenoiseOptions& options,
                     const std::optional<StopAfter>& stop) {
  const Plan plan(config, grid, options);
  if (stop) plan.check_stop(stop->name);
}

struct Denoiser::State {
  State(const Checkpoint& checkpoint, const Device& device, const DenoiserOptions& options)
      : device(device),
        config(transformer_config(checkpoint)),
        weights(load_transformer(checkpoint, config, device, options)),
        texts(device, weights, options),
        warn(options.warn) {}

  void warn_of_idle_options(const Plan& plan, const DenoiseOptions& options) const {
    if (!warn) return;
    if (options.seed != 0 && !options.noise.empty()) warn("--seed does nothing with --noise");
    if (options.skip && plan.report.skipped_blocks == 0) warn("--skip does nothing in these steps");
    if (options.tail_delta && plan.report.replaced_blocks == 0)
      warn("--tail-delta does nothing in these steps");
    const auto extrapolates = [](const Step& step) { return step.previous_weight != 0; };
    if (options.reuse_beta != 0 && std::ranges::none_of(plan.steps, extrapolates))
      warn("--ab2 does nothing in these steps");
  }

  /// With the references in place. The activations of one layout are kept until another is asked
  /// for.
  Sampling& sampling_for(LatentGrid grid, const Text& text, std::span<const Latent> references) {
    JointLayout layout = {text.tokens, {grid}};
    for (const Latent& reference : references) layout.grids.push_back(reference.grid);
    if (!sampling || sampling->transformer().layout() != layout) {
      device.synchronize();
      sampling.reset();
      sampling.emplace(device, config, weights, std::move(layout));
    }
    for (size_t i = 0; i < references.size(); ++i) {
      device.upload(sampling->transformer().latent(i + 1),
                    std::as_bytes(std::span(references[i].values)));
    }
    return *sampling;
  }

  void start_from_noise(LatentGrid grid, const Plan& plan, const DenoiseOptions& options) const {
    const int64_t tokens = grid.tokens();
    const int64_t channels = config.latent_channels;
    const std::vector<float> noise =
        options.noise.empty() ? seeded_noise(options.seed, tokens * channels) : options.noise;
    std::vector<float> latent(noise.size());
    for (int64_t i = 0; i < std::ssize(latent); ++i)
      latent[i] = noise[i % channels * tokens + i / channels];
    for (size_t i = 0; i < options.start.size(); ++i)
      latent[i] = std::lerp(options.start[i], latent[i], plan.steps.front().time);
    device.upload(sampling->transformer().latent(), std::as_bytes(std::span(latent)));
  }

  Snapshot snapshot(const Tensor& rows, int64_t limit) const {
    const int64_t count = std::min(limit, rows.rows * rows.cols);
    const Buffer floats = device.allocate(DType::F32, ceil_div(count, rows.cols), rows.cols);
    device.run(WeightedSum{rows.slice_rows(0, floats.tensor().rows), floats});
    Snapshot result = {rows.rows, rows.cols, to_host(device, floats)};
    result.values.resize(count);
    result.statistics = statistics_of(result.values);
    return result;
  }

  Device device;
  DenoiserConfig config;
  TransformerWeights weights;
  TextCache texts;
  Warn warn;
  std::optional<Sampling> sampling;
  double load_milliseconds = 0;
};

Denoiser::Denoiser(const Checkpoint& checkpoint, const Device& device,
                   const DenoiserOptions& options) {
  check_types(options);
  Stopwatch stopwatch;
  state_ = std::make_unique<State>(checkpoint, device, options);
  state_->load_milliseconds = stopwatch.lap();
}

Denoiser::Denoiser(Denoiser&&) noexcept = default;
Denoiser& Denoiser::operator=(Denoiser&&) noexcept = default;
Denoiser::~Denoiser() = default;

const DenoiserConfig& Denoiser::config() const { return state_->config; }

size_t Denoiser::weight_bytes() const { return state_->weights.nbytes; }

Denoised Denoiser::denoise(const Text& text, LatentGrid grid, const DenoiseOptions& options) {
  State& state = *state_;
  const Plan plan(state.config, grid, options);
  const bool guided = plan.guidance != 1;
  check_text(text);
  check(!guided || options.empty.tokens == text.tokens,
        "the empty text has {} tokens, but the prompt's has {}", options.empty.tokens, text.tokens);
  state.warn_of_idle_options(plan, options);
  Denoised result = {.report = plan.report};
  DenoiseReport& report = result.report;
  report.load = state.load_milliseconds;

  Stopwatch stopwatch;
  if (options.extent != Extent::Text) {
    state.sampling_for(grid, text, options.references).prepare(plan);
    state.start_from_noise(grid, plan, options);
    report.setup = stopwatch.lap();
  }
  if (options.extent == Extent::Setup) return result;

  const TextProjection projection = state.texts.get(text);
  const Buffer empty = guided ? state.texts.get(options.empty).rows : Buffer();
  report.text_source = projection.source;
  report.text = stopwatch.lap();
  if (options.extent == Extent::Text) return result;

  state.sampling->run(plan, options, projection.rows, empty, report);
  if (options.extent == Extent::WarmUp) return result;

  stopwatch.lap();
  result.latent = to_host(state.device, state.sampling->transformer().latent());
  report.read_back = stopwatch.lap();
  check_values("the denoised latent", result.latent, std::ssize(result.latent));
  report.latent = statistics_of(result.latent);
  return result;
}

std::vector<float> Denoiser::predict(const Text& text, LatentGrid grid,
                                     std::span<const float> latent, float time,
                                     std::span<const Latent> references) {
  State& state = *state_;
  check(time >= 0 && time <= 1, "the time must be 0 to 1, not {}", time);
  check_text(text);
  check_grid(grid);
  check_values("the latent", latent, grid.tokens() * state.config.latent_channels);
  check_references(state.config, grid, references);
  Sampling& sampling = state.sampling_for(grid, text, references);
  const Buffer projection = state.texts.get(text).rows;
  state.device.upload(sampling.transformer().latent(), std::as_bytes(latent));
  sampling.evaluate({state.config.double_blocks, state.config.single_blocks}, projection, time);
  std::vector<float> prediction = to_host(state.device, sampling.transformer().prediction());
  check_values("the prediction", prediction, std::ssize(prediction));
  return prediction;
}

Stopped Denoiser::inspect(const Text& text, LatentGrid grid, const StopAfter& stop,
                          const DenoiseOptions& options) {
  State& state = *state_;
  const Plan plan(state.config, grid, options);
  check_text(text);
  plan.check_stop(stop.name);
  check(stop.text_values >= 0 && stop.image_values >= 0,
        "a snapshot cannot have fewer than 0 values");
  const Transformer& transformer = state.sampling_for(grid, text, options.references).transformer();
  const std::vector<Stage> stages =
      transformer.stages({plan.double_blocks, plan.single_blocks}, true);
  const auto last = std::ranges::find(stages, stop.name, &Stage::name);

  const Buffer projection = state.texts.get(text).rows;
  state.start_from_noise(grid, plan, options);
  transformer.set_inputs(projection, plan.steps.front().time);
  for (const Stage& stage : std::span(stages.begin(), last + 1)) {
    for (const Op& op : stage.ops) state.device.run(op);
  }
  return {state.snapshot(last->result.slice_rows(0, text.tokens), stop.text_values),
          state.snapshot(last->result.slice_rows(text.tokens, grid.tokens()), stop.image_values)};
}

}  // namespace packdot
