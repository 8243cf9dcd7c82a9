// What only the library offers. tests/python compares the arithmetic with diffusers.
#include "packdot/denoiser.h"

#include <cmath>

#include "io/scratch.h"
#include "models/flux/linear_type.h"
#include "models/flux/shapes.h"
#include "models/tiny_model.h"
#include "support/refusal.h"

namespace packdot {
namespace {

constexpr DenoiserConfig kConfig = {.width = 64,
                                    .head_size = 16,
                                    .mlp_width = 96,
                                    .double_blocks = 1,
                                    .single_blocks = 2,
                                    .latent_channels = 8,
                                    .context_width = 32,
                                    .time_channels = 16};
constexpr LatentGrid kGrid = {2, 3};

class Denoising : public ScratchTest {
 protected:
  Denoiser load(const DenoiserOptions& options = {}) const {
    return {model_, Device::open("cpu"), options};
  }

  Text text(const std::string& key, int tokens = 5) {
    const auto context = [this, key, tokens] {
      ++contexts_;
      return seeded_noise(key.size(), tokens * kConfig.context_width);
    };
    return {tokens, context, key};
  }

  Checkpoint model_ = with_random_values(flux::transformer_tensors(kConfig));
  int contexts_ = 0;
};

TEST(Schedule, HasThePublishedTimes) {
  const std::vector<float> times = denoise_schedule(4096, 4);
  const float expected[] = {1, 0.967384F, 0.908144F, 0.767200F, 0};
  ASSERT_EQ(times.size(), 5);
  for (int i = 0; i < 5; ++i) EXPECT_NEAR(times[i], expected[i], 1e-6);
  EXPECT_NEAR(denoise_schedule(256, 4)[3], 0.704112, 1e-6);
  EXPECT_TRUE(refuses([] { denoise_schedule(256, 0); }, "steps must be 1 to 1000, not 0"));
}

TEST(Schedule, NoiseDependsOnEveryBitOfTheSeed) {
  EXPECT_NE(seeded_noise(1, 20), seeded_noise(1 + (uint64_t{1} << 40), 20));
  // torch.manual_seed(0); torch.randn(16)
  EXPECT_NEAR(seeded_noise(0, 16)[0], -1.1258398, 1e-6);
  EXPECT_NEAR(seeded_noise(0, 16)[15], -0.2472782, 1e-6);
}

TEST_F(Denoising, ASamplerOfOnesOwnGetsTheSameLatent) {
  Denoiser denoiser = load({.types = {"bf16"}});
  const std::vector<float> noise = seeded_noise(3, kGrid.tokens() * 8);
  std::vector<float> x(noise.size());
  for (size_t i = 0; i < x.size(); ++i) x[i] = noise[i % 8 * kGrid.tokens() + i / 8];
  const std::vector<float> times = denoise_schedule(kGrid.tokens(), 2);
  for (int step = 0; step < 2; ++step) {
    const std::vector<float> v = denoiser.predict(text("a"), kGrid, x, times[step]);
    for (size_t i = 0; i < x.size(); ++i) x[i] += (times[step + 1] - times[step]) * v[i];
  }
  const std::vector<float> latent =
      denoiser.denoise(text("a"), kGrid, {.steps = 2, .seed = 3}).latent;
  for (size_t i = 0; i < x.size(); ++i) EXPECT_NEAR(latent[i], x[i], 1e-3);
}

TEST_F(Denoising, NothingLingersFromOtherSizesTextsOrOptions) {
  Denoiser denoiser = load();
  const std::vector<float> first = denoiser.denoise(text("a"), kGrid).latent;
  denoiser.denoise(text("bb"), kGrid, {.reuse_period = 2, .reuse_beta = 1, .tail_delta = {{1, 1}}});
  EXPECT_EQ(denoiser.denoise(text("a"), kGrid).latent, first);
  denoiser.denoise(text("a", 70), {9, 1});
  const auto cancel = [](int done, int) { check(done < 2, "cancelled"); };
  EXPECT_TRUE(
      refuses([&] { denoiser.denoise(text("bb"), kGrid, {.progress = cancel}); }, "cancelled"));
  EXPECT_EQ(denoiser.denoise(text("a"), kGrid).latent, first);
}

TEST_F(Denoising, GuidanceKeepsATailForEachText) {
  Denoiser denoiser = load({.types = {"bf16"}});
  DenoiseOptions options = {.tail_delta = {{1, 1}}};
  const std::vector<float> alone = denoiser.denoise(text("bb"), kGrid, options).latent;
  options.guidance = 0;
  options.empty = text("bb");
  EXPECT_EQ(denoiser.denoise(text("a"), kGrid, options).latent, alone);
}

TEST_F(Denoising, ProjectionsStayInMemoryUnderTheirKey) {
  Denoiser denoiser = load();
  const auto source = [&](const std::string& key) {
    return denoiser.denoise(text(key), kGrid, {.extent = Extent::Text}).report.text_source;
  };
  EXPECT_EQ(source("a"), TextSource::Computed);
  EXPECT_EQ(source("a"), TextSource::Memory);
  EXPECT_EQ(source(""), TextSource::Computed);
  EXPECT_EQ(source(""), TextSource::Computed);
  EXPECT_EQ(contexts_, 3);
  for (int i = 0; i < 16; ++i) source(std::to_string(i));
  EXPECT_EQ(source("0"), TextSource::Memory);
  EXPECT_EQ(source("a"), TextSource::Computed);
}

TEST_F(Denoising, TheDiskKeyCoversWeightsTypesAndLength) {
  const auto source = [&](const LinearTypes& types, int tokens = 5) {
    Denoiser denoiser = load({.types = types, .text_cache = folder_});
    return denoiser.denoise(text("a", tokens), kGrid, {.extent = Extent::Text}).report.text_source;
  };
  EXPECT_EQ(source({}), TextSource::Computed);
  EXPECT_EQ(source({}), TextSource::Disk);
  EXPECT_EQ(source({}, 6), TextSource::Computed);
  EXPECT_EQ(source({.ends = "w4a16"}), TextSource::Computed);
  EXPECT_EQ(source({.ends = "w4a8"}), TextSource::Computed);
  std::vector<float> weights = dequantize(model_.find("txt_in.weight")->read());
  weights[1000] = 0;
  set_tensor(model_, "txt_in.weight", {64, 32}, weights);
  EXPECT_EQ(source({}), TextSource::Computed);
  EXPECT_EQ(contexts_, file_count());
}

TEST_F(Denoising, ShorterExtentsReturnNoLatent) {
  Denoiser denoiser = load();
  int steps = 0;
  const auto count = [&](int done, int) { steps = done; };
  EXPECT_TRUE(denoiser.denoise(text("a"), kGrid, {.extent = Extent::Setup, .progress = count})
                  .latent.empty());
  EXPECT_EQ(contexts_ + steps, 0);
  EXPECT_TRUE(denoiser.denoise(text("a"), kGrid, {.extent = Extent::WarmUp, .progress = count})
                  .latent.empty());
  EXPECT_EQ(steps, 4);
}

TEST_F(Denoising, RefusesWhatHasNoMeaning) {
  Denoiser denoiser = load();
  const auto refused = [&](const DenoiseOptions& options, std::string_view cause,
                           LatentGrid grid = kGrid) {
    return refuses([&] { denoiser.denoise(text("a"), grid, options); }, cause);
  };
  EXPECT_TRUE(refused({}, "not 0 rows of 3", {0, 3}));
  EXPECT_TRUE(refused({}, "1 to 65536 tokens", {1 << 20, 1 << 20}));
  EXPECT_TRUE(refused({.noise = {1, 2}}, "the noise must have 48 values, not 2"));
  EXPECT_TRUE(refused({.noise = std::vector(48, NAN)}, "the noise is not finite"));
  EXPECT_TRUE(refused({.times = {1, 0.2F, 0.4F}}, "time 2 is 0.4"));
  EXPECT_TRUE(refused({.guidance = 4}, "the empty text has 512 tokens"));
  EXPECT_TRUE(refused({.reuse_period = 0}, "period of reuse"));
  EXPECT_TRUE(refused({.skip = {{0, 1}}}, "skipping must start at step 1"));
  EXPECT_TRUE(refused({.tail_delta = {{1, 0}}}, "single block 1 to 1, not 0"));
  EXPECT_TRUE(refused({.single_blocks = 3}, "cannot run 3 of the model's 2 single blocks"));
  EXPECT_EQ(contexts_, 0);
  const Text narrow = {5, [] { return std::vector<float>(5 * 31); }};
  EXPECT_TRUE(
      refuses([&] { denoiser.denoise(narrow, kGrid); }, "not 5 tokens of the model's width, 32"));
  EXPECT_TRUE(refuses([&] { denoiser.denoise({}, kGrid); }, "the text has no context"));
  EXPECT_TRUE(refuses([&] { load({.types = {.ends = "int3"}}); }, "w4a16"));
  EXPECT_TRUE(refuses([&] { load({.quantize = {.imatrix = "a.gguf"}}); }, "no tensor_types or"));
}

TEST(LinearTypes, DefaultsDependOnWhatIsStored) {
  using enum flux::LinearGroup;
  const auto format = [](const LinearTypes& types, flux::LinearGroup group, const char* stored) {
    return flux::linear_type(types, group, {"", {64, 96}, stored}).format;
  };
  EXPECT_EQ(format({}, Double, "bf16"), Format::W8A8);
  EXPECT_EQ(format({"w8a8"}, Ends, "bf16"), Format::BF16);
  EXPECT_EQ(format({"w8a8"}, Conditioning, "f16"), Format::F16);
  EXPECT_EQ(format({"BF16"}, SingleMlp, "f32"), Format::F32);
  EXPECT_EQ(format({"bf16"}, SingleMlp, "q8_0"), Format::BF16);
  EXPECT_EQ(format({}, SingleMlp, "q8_0"), Format::Q8_0);
  EXPECT_EQ(format({"q4_k"}, SingleMlp, "f16"), Format::Q5_0);
  EXPECT_EQ(format({}, SingleOutput, "q4_zp_t"), Format::W8A8);
  EXPECT_EQ(format({"q4_zp"}, SingleOutput, "q4_zp_t"), Format::Q4_ZP_T);

  EXPECT_EQ(flux::text_encoder_type("", {"w8a8"}, true), "q8_0");
  EXPECT_EQ(flux::text_encoder_type("", {"w4a16"}, true), "q4_zp");
  EXPECT_EQ(flux::text_encoder_type("", {"bf16"}, true), "");
  EXPECT_EQ(flux::text_encoder_type("", {"q4_k"}, false), "");
  EXPECT_EQ(flux::text_encoder_type("Q6_K", {"bf16"}, false), "q6_k");
}

}  // namespace
}  // namespace packdot
