#include <vector>

#include "core/check.h"
#include "io/flux/parts.h"
#include "io/input_file.h"
#include "io/tokenizer_keys.h"
#include "packdot/hub.h"
#include "packdot/open_model.h"

namespace packdot {

ImageModel open_image_model(std::string_view name, const OpenImageOptions& options) {
  std::vector<ImagePart> own_parts = {ImagePart::Transformer};
  if (options.vae.empty()) own_parts.push_back(ImagePart::Vae);
  if (options.with_text_encoder && options.text_encoder.empty())
    own_parts.push_back(ImagePart::TextEncoder);
  // A mistyped tokenizer or LoRA is refused before a long download.
  const std::filesystem::path tokenizer =
      options.tokenizer.empty() ? "" : locate_metadata(options.tokenizer, options.progress);
  std::vector<Lora> loras = options.loras;
  for (Lora& lora : loras)
    lora.path = locate_image_part(lora.path.string(), ImagePart::Transformer, options.progress);
  const std::filesystem::path path = locate_image_parts(name, own_parts, options.progress);

  const auto place_of = [&](const std::string& other, std::string_view option, ImagePart part) {
    if (!other.empty()) return locate_image_part(other, part, options.progress);
    if (!flux::is_pipeline(path))
      throw MissingPart(fmt::format("{} is only the transformer, so {} is needed", name, option),
                        part);
    return std::filesystem::path(path);
  };
  ImageModel model = {
      merge_loras(open_image_part(path, ImagePart::Transformer), loras, options.threads),
      open_image_part(place_of(options.vae, "--vae", ImagePart::Vae), ImagePart::Vae)};
  if (!options.with_text_encoder) return model;

  constexpr ImagePart kEncoder = ImagePart::TextEncoder;
  const std::filesystem::path encoder = place_of(options.text_encoder, "--text-encoder", kEncoder);
  model.text_encoder = open_image_part(encoder, kEncoder, tokenizer);
  const std::filesystem::path pipelines = path / flux::kTokenizerFolder;
  if (!tokenizer_keys::has_tokenizer(model.text_encoder->metadata) && encoder != path &&
      is_present(pipelines / "tokenizer.json"))
    model.text_encoder = open_image_part(encoder, kEncoder, pipelines);
  return model;
}

}  // namespace packdot
