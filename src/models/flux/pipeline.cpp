#include <fmt/ranges.h>

#include <random>

#include "core/stopwatch.h"
#include "io/input_file.h"
#include "models/flux/checks.h"
#include "models/flux/linear_type.h"
#include "models/flux/shapes.h"
#include "models/flux/text_encoder.h"
#include "models/flux/vae_network.h"
#include "packdot/image_pipeline.h"
#include "runtime/best_device.h"

namespace packdot {

using namespace flux;

namespace {

VaeConfig vae_config_of(const ImageModel& model, VaeHalf half = VaeHalf::Decoder) {
  return about("the VAE", [&] { return vae_config(model.vae, half); });
}

/// The parts, once each has been checked by itself and against the others.
struct CheckedParts {
  CheckedParts(const ImageModel& model, const Device& device, const ImageOptions& options) {
    check_types(options.denoiser);
    check_vae_tile(options.vae_tile);
    const DenoiserConfig config = model.denoiser_config();
    vae = vae_config_of(model);
    check(config.latent_channels == 4 * vae.latent_channels,
          "the transformer's latent has {} channels, but the VAE's has {}", config.latent_channels,
          4 * vae.latent_channels);
    encodes_pictures = options.vae_encoder && has_vae_encoder(model.vae);
    if (encodes_pictures) model.check_vae_encoder();
    if (!model.text_encoder) return;
    encoder = about("the text encoder", [&] {
      return std::make_shared<TextEncoder>(*model.text_encoder, device, options);
    });
    check(encoder->context_width() == config.context_width,
          "the text encoder gives a context of width {}, but the transformer takes {}",
          encoder->context_width(), config.context_width);
  }

  VaeConfig vae;
  bool encodes_pictures;
  std::shared_ptr<TextEncoder> encoder;
};

}  // namespace

ImageModel ImageModel::open(const std::filesystem::path& folder) {
  return {open_image_part(folder, ImagePart::Transformer), open_image_part(folder, ImagePart::Vae),
          open_image_part(folder, ImagePart::TextEncoder)};
}

DenoiserConfig ImageModel::denoiser_config() const {
  return about("the transformer", [&] { return transformer_config(transformer); });
}

int ImageModel::token_pixels() const { return vae_config_of(*this).token_pixels(); }

void ImageModel::check_vae_encoder() const {
  check(vae_config_of(*this, VaeHalf::Encoder).token_pixels() == token_pixels(),
        "the VAE's encoder and decoder differ in their number of levels");
}

void check_picture_size(PictureSize size) {
  const auto [width, height] = size;
  check(width > 0 && height > 0 && width % kTokenPixels == 0 && height % kTokenPixels == 0,
        "the size must be positive multiples of {}, not {}x{}", kTokenPixels, width, height);
  check(int64_t{width / kTokenPixels} * (height / kTokenPixels) <= kMostImageTokens,
        "{}x{} has more pixels than the limit, which is 4096x4096", width, height);
}

struct ImagePipeline::State {
  State(const CheckedParts& parts, const ImageModel& model, const Device& device,
        const ImageOptions& options)
      : device(device),
        encoder(parts.encoder),
        vae(model.vae, device, options.vae_tile, vae_precision(options.denoiser.types)),
        denoiser(model.transformer, device, options.denoiser),
        token_pixels(parts.vae.token_pixels()),
        text_tokens(options.text_tokens),
        warn(options.denoiser.warn),
        keeps_texts_on_disk(!options.denoiser.text_cache.empty()) {
    if (parts.encodes_pictures)
      vae_encoder.emplace(model.vae, device, options.vae_tile,
                          vae_precision(options.denoiser.types));
    if (encoder != nullptr && !options.lazy_text_encoder) encoder->load();
  }

  Device device;
  std::shared_ptr<TextEncoder> encoder;  ///< a Text may outlive the pipeline
  VaeDecoder vae;
  std::optional<VaeEncoder> vae_encoder;
  Denoiser denoiser;
  int token_pixels;
  int text_tokens;
  Warn warn;
  bool keeps_texts_on_disk;
  /// Stands for the encoder in keys that end with the process: its identity takes seconds to find.
  std::string nickname = fmt::format("{} {}", std::random_device()(), std::random_device()());
};

ImagePipeline::ImagePipeline(const ImageModel& model, const Device& device,
                             const ImageOptions& options)
    : state_(load_on_best(device, [&](const Device& on) {
        return std::make_unique<State>(CheckedParts(model, on, options), model, on, options);
      })) {}

const Device& ImagePipeline::device() const { return state_->device; }

ImagePipeline::ImagePipeline(ImagePipeline&&) noexcept = default;
ImagePipeline& ImagePipeline::operator=(ImagePipeline&&) noexcept = default;
ImagePipeline::~ImagePipeline() = default;

Denoiser& ImagePipeline::denoiser() { return state_->denoiser; }

LatentGrid ImagePipeline::grid_of(PictureSize size) const {
  check_picture_size(size);
  return {size.height / state_->token_pixels, size.width / state_->token_pixels};
}

Text ImagePipeline::text(std::string_view prompt) {
  const std::shared_ptr<TextEncoder>& encoder = state_->encoder;
  check(encoder != nullptr, "a prompt needs a text encoder, and the pipeline has none");
  const std::vector<Token> tokens = encoder->tokenize(prompt);
  const std::string& identity =
      state_->keeps_texts_on_disk ? encoder->identity() : state_->nickname;
  return {.tokens = state_->text_tokens,
          .context = [encoder, tokens] { return encoder->encode(tokens); },
          .key = fmt::format("{}: {}", identity, fmt::join(tokens, " "))};
}

Picture ImagePipeline::decode(std::span<const float> latent, LatentGrid grid) {
  return state_->vae.decode(latent, grid);
}

Latent ImagePipeline::encode(const Picture& picture) {
  std::optional<VaeEncoder>& encoder = state_->vae_encoder;
  if (!encoder) fail("a picture as input needs the VAE's encoder, and the pipeline has none");
  return encoder->encode(picture);
}

void ImagePipeline::add_pictures(const Edit& edit, DenoiseOptions& options) {
  std::span<const Picture> pictures = edit.pictures();
  if (const std::optional<float> strength = edit.options().strength) {
    check(!pictures.empty(), "a strength needs a picture to start from");
    options.start = encode(pictures.front()).values;
    options.strength = *strength;
    pictures = pictures.subspan(1);
  }
  for (const Picture& picture : pictures) options.references.push_back(encode(picture));
}

void ImagePipeline::add_negative_prompt(std::string_view prompt, DenoiseOptions& options) {
  if (state_->denoiser.config().is_guided(options.guidance)) {
    options.empty = about("guidance", [&] { return text(prompt); });
  } else if (!prompt.empty() && state_->warn) {
    state_->warn("a negative prompt does nothing with a guidance of 1");
  }
}

GeneratedImage ImagePipeline::generate(std::string_view prompt, PictureSize size,
                                       const DenoiseOptions& options) {
  return generate(text(prompt), size, options);
}

GeneratedImage ImagePipeline::generate(const Text& text, PictureSize size,
                                       const DenoiseOptions& options) {
  const LatentGrid grid = grid_of(size);
  DenoiseOptions complete = options;
  const Text& empty = options.empty;
  if (!empty.context && empty.key.empty() && empty.projection.empty())
    add_negative_prompt("", complete);
  const Denoised denoised = state_->denoiser.denoise(text, grid, complete);
  GeneratedImage image = {.report = denoised.report};
  if (options.extent != Extent::Whole) return image;
  Stopwatch stopwatch;
  image.picture = decode(denoised.latent, grid);
  image.decode_milliseconds = stopwatch.lap();
  return image;
}

}  // namespace packdot
