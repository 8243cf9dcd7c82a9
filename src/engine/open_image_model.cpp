#include <vector>

#include "core/check.h"
#include "io/flux/parts.h"
#include "packdot/hub.h"
#include "packdot/open_model.h"

namespace packdot {

ImageModel open_image_model(std::string_view name, const OpenImageOptions& options) {
  std::vector<ImagePart> own_parts = {ImagePart::Transformer};
  if (options.vae.empty()) own_parts.push_back(ImagePart::Vae);
  if (options.with_text_encoder && options.text_encoder.empty())
    own_parts.push_back(ImagePart::TextEncoder);
  const std::filesystem::path path = locate_image_parts(name, own_parts, options.progress);

  const auto open = [&](const std::string& other, std::string_view option, ImagePart part) {
    if (!other.empty())
      return open_image_part(locate_image_part(other, part, options.progress), part);
    if (!flux::is_pipeline(path))
      throw MissingPart(fmt::format("{} is only the transformer, so {} is needed", name, option),
                        part);
    return open_image_part(path, part);
  };
  ImageModel model = {open_image_part(path, ImagePart::Transformer),
                      open(options.vae, "--vae", ImagePart::Vae)};
  if (options.with_text_encoder)
    model.text_encoder = open(options.text_encoder, "--text-encoder", ImagePart::TextEncoder);
  return model;
}

}  // namespace packdot
