#include "packdot/vae.h"

#include <gtest/gtest.h>

#include <cmath>

#include "io/flux/parts.h"
#include "models/flux/precision.h"
#include "models/flux/shapes.h"
#include "models/flux/vae_network.h"
#include "models/tiny_model.h"
#include "packdot/image_pipeline.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

const flux::VaeConfig kVae = {.latent_channels = 2, .widths = {8, 8, 4, 4}, .groups = 2};

Checkpoint vae_weights(flux::VaeConfig config = kVae) {
  Checkpoint checkpoint = with_random_values(flux::vae_tensors(config));
  config.half = flux::VaeHalf::Encoder;
  for (const CheckpointTensor& tensor : with_random_values(flux::vae_tensors(config)).tensors) {
    if (tensor.name.starts_with("encoder.")) checkpoint.tensors.push_back(tensor);
  }
  checkpoint.metadata.set(flux::kNormGroupsKey, config.groups);
  return checkpoint;
}

/// Noise on a slope, so that no two strips have the same statistics.
std::vector<float> sloping(int64_t count) {
  std::vector<float> values = seeded_noise(1, count);
  for (int64_t i = 0; i < count; ++i)
    values[i] = values[i] / 4 + 2 * static_cast<float>(i) / static_cast<float>(count) - 1;
  return values;
}

Picture sloping_picture(PictureSize size) {
  Picture picture = {size};
  for (const float value : sloping(int64_t{3} * size.width * size.height))
    picture.rgb.push_back(static_cast<uint8_t>(128 + 50 * value));
  return picture;
}

PACKDOT_DEVICE_SUITE(Pictures);

TEST_P(Pictures, AreTheSameInStrips) {
  const Checkpoint weights =
      vae_weights({.latent_channels = 2, .widths = {8, 8, 4}, .blocks = 1, .groups = 2});
  // A tile this small puts both finer levels in strips, of which the last is shorter.
  constexpr int kTile = 16;
  constexpr flux::PixelGrid kLatent = {19, 6};
  for (const flux::VaeHalf half : {flux::VaeHalf::Decoder, flux::VaeHalf::Encoder}) {
    const std::vector<float> input =
        sloping(kLatent.pixels() * (half == flux::VaeHalf::Decoder ? 2 : 3 * 16));
    const auto run = [&](int tile) {
      return flux::VaeNetwork(weights, flux::vae_config(weights, half), device(), tile,
                              VaePrecision::Fastest)
          .run(input, kLatent);
    };
    const std::vector<float> whole = run(kDefaultVaeTile);
    const std::vector<float> strips = run(kTile);
    ASSERT_EQ(strips.size(), whole.size());
    // The last bits of a norm's factors differ, which can tip the rounding to bf16.
    const float bound = (flux::multiplies_halves(device()) ? 0x1p-5F : 0x1p-16F) *
                        (std::ranges::max(whole) - std::ranges::min(whole));
    for (size_t i = 0; i < whole.size(); ++i) ASSERT_NEAR(strips[i], whole[i], bound) << i;
  }
}

TEST_P(Pictures, ComeCloseToTheReference) {
  // Heads of 64 reach the tuned attention of a GPU.
  const flux::VaeConfig vae = {
      .latent_channels = 2, .widths = {64, 8, 8, 8}, .blocks = 1, .groups = 2};
  const ImageModel model = {
      with_random_values(flux::transformer_tensors({128, 64, 96, 1, 2, 8, 16, 16})),
      vae_weights(vae)};
  const Text text = {30, [] { return seeded_noise(0, 30 * 16); }};
  for (const char* type : {"bf16", "w8a8", "w4a16", "w4a8"}) {
    const auto picture = [&](const Device& on) {
      ImagePipeline pipeline(model, on, {.denoiser = {.types = {type}, .rotate = true}});
      DenoiseOptions options = {.steps = 3, .tail_delta = {{2, 1}}};
      if (type == std::string_view("bf16")) {
        options.references = {pipeline.encode(sloping_picture({32, 48}))};
        options.start = pipeline.encode(sloping_picture({80, 48})).values;
      }
      return pipeline.generate(text, {80, 48}, options).picture.rgb;
    };
    const std::vector<uint8_t> ours = picture(device());
    const std::vector<uint8_t> expected = picture(Device::open("reference"));
    double squares = 0;
    for (size_t i = 0; i < ours.size(); ++i) squares += std::pow(ours[i] - expected[i], 2);
    EXPECT_GT(std::ranges::max(expected) - std::ranges::min(expected), 100);
    EXPECT_GT(10 * std::log10(255.0 * 255 * std::ssize(ours) / squares), 37) << type;
  }
}

TEST(Edit, SizesItsPicturesAsDiffusersDoes) {
  const auto size_of = [](PictureSize given, const EditOptions& options = {}) {
    Edit edit(options);
    edit.add(sloping_picture(given));
    return std::pair(edit.size(), PictureSize(edit.pictures().front()));
  };
  using Sizes = std::pair<PictureSize, PictureSize>;
  EXPECT_EQ(Edit().size(), (PictureSize{1024, 1024}));
  EXPECT_EQ(size_of({100, 70}), Sizes({96, 64}, {96, 64}));
  EXPECT_EQ(size_of({1600, 900}), Sizes({1360, 768}, {1360, 768}));
  EXPECT_EQ(size_of({100, 70}, {.height = 32}), Sizes({96, 32}, {96, 64}));
  EXPECT_EQ(size_of({100, 70}, {160, 320, 0.5F}), Sizes({160, 320}, {160, 320}));
  EXPECT_TRUE(refuses([&] { size_of({100, 63}); }, "at least 64"));
  EXPECT_TRUE(refuses([&] { size_of({64, 513}); }, "at most 8 times"));
  EXPECT_TRUE(refuses([&] { size_of({64, 64}, {4096, 4096}); }, "65552 tokens together"));
  EXPECT_TRUE(refuses([&] { Edit({.strength = 0}); }, "above 0"));
  EXPECT_TRUE(refuses([&] { Edit().add({{64, 64}}); }, "0 bytes are not a picture"));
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
