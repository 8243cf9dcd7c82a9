// From a prompt to a picture with FLUX.2 klein.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/denoiser.h"
#include "packdot/edit.h"
#include "packdot/export.h"
#include "packdot/image_parts.h"
#include "packdot/picture.h"
#include "packdot/vae.h"

namespace packdot {

struct PACKDOT_API ImageModel {
  Checkpoint transformer;
  Checkpoint vae;
  std::optional<Checkpoint> text_encoder;  ///< without it, a caller supplies each Text

  /// From the folder of a diffusers pipeline.
  static ImageModel open(const std::filesystem::path& folder);

  /// These two check every tensor of their part, and read none.
  DenoiserConfig denoiser_config() const;
  /// kTokenPixels, unless the VAE has fewer levels than FLUX.2's.
  int token_pixels() const;
  /// Likewise. Refuses a VAE that cannot take pictures as input.
  void check_vae_encoder() const;
};

struct ImageOptions {
  DenoiserOptions denoiser;
  /// A type for the text encoder, or "bf16" for no quantisation. By default it follows the blocks,
  /// with Q8_0 for W8A8; a file that is quantised already stays as it is.
  std::string text_type;
  /// The context joins the residual stream after this many layers each.
  std::vector<int> text_layers = {9, 18, 27};
  int text_tokens = 512;
  /// The VAE takes at most this many pixels squared at once, and larger pictures in strips.
  int vae_tile = kDefaultVaeTile;
  /// Loads the text encoder only for the first prompt that is not in the text cache. Its files must
  /// stay as they are until then.
  bool lazy_text_encoder = false;
  /// Loads the VAE's encoder too, if its file has one. Only pictures as input need it.
  bool vae_encoder = true;
};

struct GeneratedImage {
  Picture picture;  ///< empty unless the extent is Whole
  DenoiseReport report;
  double decode_milliseconds = 0;
};

class PACKDOT_API ImagePipeline {
 public:
  /// Checks every part before it loads any. No file of the model is read afterwards.
  ImagePipeline(const ImageModel& model, const Device& device, const ImageOptions& options = {});
  ImagePipeline(ImagePipeline&&) noexcept;
  ImagePipeline& operator=(ImagePipeline&&) noexcept;
  ~ImagePipeline();

  /// The one that it was given, or its Device::for_models.
  const Device& device() const;

  /// With guidance, `options.empty` defaults to the empty prompt.
  GeneratedImage generate(std::string_view prompt, PictureSize size,
                          const DenoiseOptions& options = {});
  GeneratedImage generate(const Text& text, PictureSize size, const DenoiseOptions& options = {});

  /// These two complete options, which then serve any number of calls. The first encodes an edit's
  /// pictures, for a result of `edit.size()`.
  void add_pictures(const Edit& edit, DenoiseOptions& options);
  /// Without guidance it does nothing, and warns unless the prompt is empty.
  void add_negative_prompt(std::string_view prompt, DenoiseOptions& options);

  /// The three steps of `generate`. A prompt that has to be cut gets a warning. Spellings of
  /// control tokens in it stay text.
  Text text(std::string_view prompt);
  Denoiser& denoiser();
  Picture decode(std::span<const float> latent, LatentGrid grid);
  /// The inverse of `decode`. It resizes nothing.
  Latent encode(const Picture& picture);

  /// Refuses a size that is not a multiple of 16.
  LatentGrid grid_of(PictureSize size) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace packdot
