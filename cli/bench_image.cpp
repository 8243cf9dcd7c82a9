#include <algorithm>
#include <random>

#include "bench.h"
#include "image_options.h"
#include "packdot/edit.h"
#include "packdot/synthesize.h"
#include "packdot/vae.h"

namespace packdot::cli {
namespace {

/// A multiply-add counts as 2. The small layers around the blocks are left out.
double operations_of(const DenoiserConfig& config, double tokens) {
  const double width = config.width;
  const double block =
      2 * tokens * width * (4 * width + 3.0 * config.mlp_width) + 4 * tokens * tokens * width;
  return block * (config.double_blocks + config.single_blocks);
}

std::vector<Field> time_step(const DenoiserArguments& shared, const DenoiserConfig& config,
                             const Device& device, LatentGrid grid, int references,
                             int repetitions) {
  DenoiserOptions loading = shared.options();
  loading.quantize.force = true;  // random weights have nothing to lose
  Denoiser denoiser(synthesize_transformer(config, shared.device.threads), device, loading);
  Text text = {.key = "random"};
  text.context = [&] { return seeded_noise(1, int64_t{text.tokens} * config.context_width); };
  DenoiseOptions options = {.steps = 1, .profile = shared.profile()};
  options.references.assign(references,
                            {grid, seeded_noise(2, grid.tokens() * config.latent_channels)});
  // A GPU needs a run to reach its clock. A step on a CPU is long, and its first is like the rest.
  if (!runs_on_host(device)) denoiser.denoise(text, grid, options);
  options.steps = repetitions;
  options.progress = [](int, int) {};  // so that each step is waited for
  const DenoiseReport report = denoiser.denoise(text, grid, options).report;

  const double operations =
      operations_of(config, static_cast<double>(text.tokens + (1 + references) * grid.tokens()));
  std::vector<Field> fields = {
      {"type", "type", shared.type.empty() ? "w8a8" : shared.type},
      {"weight_gigabytes", "weights GB", 1e-9 * static_cast<double>(denoiser.weight_bytes())},
      {"microseconds", "microseconds", 1e3 * report.median_step},
      {"tflops", "TFLOPS", 1e-9 * operations / report.median_step}};
  for (const auto& [phase, time] : report.phases)
    fields.push_back({phase, phase, 1e3 * time / repetitions});
  return fields;
}

double time_decoder(const Checkpoint& weights, const Device& device, LatentGrid grid,
                    int repetitions) {
  VaeDecoder vae(weights, device);
  const std::vector<float> latent =
      seeded_noise(1, grid.tokens() * DenoiserConfig().latent_channels);
  return median_of(repetitions, [&] { return seconds_of([&] { vae.decode(latent, grid); }); });
}

double time_encoder(const Checkpoint& weights, const Device& device, PictureSize size,
                    int repetitions) {
  VaeEncoder vae(weights, device);
  Picture picture = {size, std::vector<uint8_t>(size_t{3} * size.width * size.height)};
  std::ranges::generate(picture.rgb, std::minstd_rand());
  return median_of(repetitions, [&] { return seconds_of([&] { vae.encode(picture); }); });
}

}  // namespace

void bench_image_command(Arguments& arguments) {
  DenoiserConfig config;
  bool vae = false;
  bool encoder = false;
  int references = 0;
  int repetitions = 3;
  DenoiserArguments shared(arguments);
  const Option& decoder = arguments.add("--vae", &vae, "Time the VAE's decoder in place of a step");
  arguments.add("--vae-encoder", &encoder, "Time its encoder").excludes(decoder);
  arguments.add("--references", &references, "Pictures of the same size that a step sees besides")
      .range(0, kMostEditPictures);
  arguments.add("--double-blocks", &config.double_blocks, "Double blocks in the model")
      .range(1, 100);
  arguments.add("--single-blocks", &config.single_blocks, "Single blocks in the model")
      .range(0, 100);
  arguments.add("-r,--repetitions", &repetitions, "Runs to take the median of")
      .range(1, kMostSteps);
  Results results(arguments);
  arguments.parse();
  if (vae || encoder) {
    arguments.warn_of(
        {&shared.type, &shared.linears, &shared.rotate, &shared.group, &shared.profile_phases,
         &shared.profile_fine, &config.double_blocks, &config.single_blocks, &references},
        vae ? "with --vae" : "with --vae-encoder");
  }

  const PictureSize size = shared.picture_size();
  const LatentGrid grid = {size.height / kTokenPixels, size.width / kTokenPixels};
  const Device device = shared.device.open();
  std::vector<Field> fields;
  if (vae || encoder) {
    const Checkpoint weights = synthesize_vae(shared.device.threads);
    const double seconds = vae ? time_decoder(weights, device, grid, repetitions)
                               : time_encoder(weights, device, size, repetitions);
    fields = {{"microseconds", "microseconds", 1e6 * seconds}};
  } else {
    fields = time_step(shared, config, device, grid, references, repetitions);
  }
  fields.insert(fields.begin(),
                {{"device", "device", device.info().name}, {"size", "size", shared.size}});
  results.print(fields);
}

}  // namespace packdot::cli
