#include "models/flux/vae.h"

#include <gtest/gtest.h>

#include <cmath>

#include "io/flux/parts.h"
#include "models/flux/cuts.h"
#include "models/tiny_model.h"
#include "packdot/image_pipeline.h"
#include "runtime/transfer.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

const flux::VaeConfig kVae = {.latent_channels = 2, .widths = {8, 8, 4, 4}, .groups = 2};

Checkpoint vae_weights() {
  Checkpoint checkpoint = with_random_values(flux::vae_tensors(kVae));
  checkpoint.metadata.set(flux::kNormGroupsKey, kVae.groups);
  return checkpoint;
}

TEST(VaeTiles, CoverEachPixelOnceAndKeepTheirDistanceFromInnerEdges) {
  constexpr int kReach = 13;
  for (int length = 1; length < 300; ++length) {
    for (const int longest : {27, 32, 128}) {
      const flux::Cuts cuts(length, longest, kReach);
      ASSERT_LE(cuts.window(), longest);
      int covered = 0;
      for (int i = 0; i < cuts.count(); ++i) {
        const auto [start, first, end] = cuts[i];
        ASSERT_EQ(first, std::exchange(covered, end));
        ASSERT_TRUE(start >= 0 && start + cuts.window() <= length && first <= end);
        ASSERT_TRUE(start == 0 || first - start >= kReach);
        ASSERT_TRUE(start + cuts.window() == length || start + cuts.window() - end >= kReach);
      }
      ASSERT_EQ(covered, length);
      const std::vector<int> samples = cuts.samples();
      ASSERT_TRUE(std::ranges::is_sorted(samples) && samples.front() >= 0 &&
                  samples.back() < length);
    }
  }
}

TEST(VaeTiles, NothingBeyondTheReachTouchesAPixel) {
  const Device device = Device::open("cpu");
  const flux::VaeLayers layers = flux::load_vae_layers(vae_weights(), kVae, device);
  const int reach = flux::reach_of_levels(kVae);
  const flux::VaePass pass = flux::vae_levels(device, kVae, layers, 1, 2 * reach);
  std::vector<float> input = seeded_noise(1, pass.input.rows * pass.input.cols);
  device.upload(pass.input, std::as_bytes(std::span(input)));
  for (const Op& op : pass.ops) device.run(op);

  // NaN shows every pixel that the first one reaches, however faintly.
  input[0] = NAN;
  device.upload(pass.input, std::as_bytes(std::span(input)));
  for (const Op& op : pass.ops) {
    if (!std::holds_alternative<GroupNormFactors>(op)) device.run(op);
  }
  const std::vector<float> first_row =
      to_host(device, pass.output.slice_rows(0, 2 * reach * kVae.zoom()));
  const int64_t touched =
      std::ranges::count_if(first_row, [](float value) { return std::isnan(value); }) / 3;
  EXPECT_GT(touched, reach * kVae.zoom());
  EXPECT_LE(touched, (reach + 1) * kVae.zoom());
}

PACKDOT_DEVICE_SUITE(Pictures);

TEST_P(Pictures, ComeCloseToTheReference) {
  // Heads of 64 reach the tuned attention of a GPU.
  const flux::VaeConfig vae = {
      .latent_channels = 2, .widths = {64, 8, 8, 8}, .blocks = 1, .groups = 2};
  ImageModel model = {with_random_values(flux::transformer_tensors({128, 64, 96, 1, 2, 8, 16, 16})),
                      with_random_values(flux::vae_tensors(vae))};
  model.vae.metadata.set(flux::kNormGroupsKey, vae.groups);
  const Text text = {30, [] { return seeded_noise(0, 30 * 16); }};
  for (const char* type : {"bf16", "w8a8", "w4a16", "w4a8"}) {
    const auto picture = [&](const Device& on) {
      ImagePipeline pipeline(model, on, {.denoiser = {.types = {type}, .rotate = true}});
      return pipeline.generate(text, {80, 48}, {.steps = 3, .tail_delta = {{2, 1}}}).picture.rgb;
    };
    const std::vector<uint8_t> ours = picture(device());
    const std::vector<uint8_t> expected = picture(Device::open("reference"));
    double squares = 0;
    for (size_t i = 0; i < ours.size(); ++i) squares += std::pow(ours[i] - expected[i], 2);
    EXPECT_GT(std::ranges::max(expected) - std::ranges::min(expected), 100);
    EXPECT_GT(10 * std::log10(255.0 * 255 * std::ssize(ours) / squares), 37) << type;
  }
}

TEST(ImagePipeline, RunsOnATextOfOnesOwn) {
  const DenoiserConfig config = {32, 16, 32, 1, 1, 8, 16, 16};
  ImageModel model = {with_random_values(flux::transformer_tensors(config)), vae_weights()};
  const Device device = Device::open("cpu");
  ImagePipeline pipeline(model, device);
  const Text text = {3, [] { return seeded_noise(0, 3 * 16); }};
  const Picture picture = pipeline.generate(text, {48, 32}).picture;
  EXPECT_EQ(std::pair(picture.width, picture.height), std::pair(48, 32));
  const std::vector<float> latent = pipeline.denoiser().denoise(text, {2, 3}).latent;
  EXPECT_EQ(picture.rgb, pipeline.decode(latent, {2, 3}).rgb);
  EXPECT_EQ(picture.rgb, VaeDecoder(model.vae, device).decode(latent, {2, 3}).rgb);
  EXPECT_EQ(model.token_pixels(), kTokenPixels);
  EXPECT_TRUE(pipeline.generate(text, {48, 32}, {.extent = Extent::WarmUp}).picture.rgb.empty());

  EXPECT_TRUE(refuses([&] { pipeline.generate("a fox", {48, 32}); }, "needs a text encoder"));
  EXPECT_TRUE(refuses(
      [&] {
        pipeline.generate(text, {48, 32}, {.guidance = 2});
      },
      "guidance: a prompt needs"));
  EXPECT_TRUE(refuses([&] { pipeline.generate(text, {48, 40}); }, "multiples of 16, not 48x40"));
  EXPECT_TRUE(refuses([&] { pipeline.decode(latent, {3, 3}); }, "must have 72 values, not 48"));
  EXPECT_TRUE(refuses(
      [&] {
        pipeline.decode(std::vector(48, 3e38F), {2, 3});
      },
      "the decoded picture is not finite"));
  model.transformer = with_random_values(flux::transformer_tensors({32, 16, 32, 1, 1, 12, 16, 16}));
  EXPECT_TRUE(
      refuses([&] { ImagePipeline(model, device); }, "has 12 channels, but the VAE's has 8"));
}

}  // namespace
}  // namespace packdot
