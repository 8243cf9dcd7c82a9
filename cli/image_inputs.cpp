#include "image_inputs.h"

#include <fmt/ranges.h>

#include "packdot/npy.h"
#include "support.h"

namespace packdot::cli {
namespace {

/// Drops the batch of one that PyTorch puts first.
NpyArray read_array(const std::string& path, size_t rank, std::string_view wanted) {
  NpyArray array = read_npy(path);
  if (array.shape.size() == rank + 1 && array.shape[0] == 1) array.shape.erase(array.shape.begin());
  check(array.shape.size() == rank && !array.values.empty(), "{} must be {}, not [{}]", path,
        wanted, fmt::join(array.shape, ", "));
  return array;
}

}  // namespace

InputArguments::InputArguments(Arguments& arguments) {
  const Option& image = arguments.add_repeatable(
      "--image", &pictures, "A PNG or JPEG file to edit or refer to; the first sets the size");
  arguments
      .add("--strength", &strength,
           "Add noise to the first --image, and run this share of the steps on it: up to 1")
      .needs(image);
  arguments.add("--context", &context, "A .npy file [tokens, width] in place of the text encoder");
  arguments.add("--noise", &noise,
                "A .npy file [128, height / 16, width / 16] in place of the seed");
  arguments.add("--text-projection", &projection,
                "A raw f32 file that holds this prompt's projection");
}

std::vector<std::filesystem::path> InputArguments::files() const {
  std::vector<std::filesystem::path> all = {context, noise, projection};
  all.insert(all.end(), pictures.begin(), pictures.end());
  return all;
}

InputArguments::Noise InputArguments::read_noise(const DenoiserConfig& config, int token_side,
                                                 std::optional<PictureSize> size) const {
  NpyArray array = read_array(noise, 3, "[channels, rows, columns]");
  const std::vector<int64_t>& shape = array.shape;
  if (!size && shape[1] * shape[2] <= kMostImageTokens)
    size = {static_cast<int>(shape[2]) * token_side, static_cast<int>(shape[1]) * token_side};
  const auto [width, height] = size.value_or(PictureSize());
  const std::vector<int64_t> wanted = {config.latent_channels, height / token_side,
                                       width / token_side};
  check(shape == wanted, "the noise for {}x{} must be [{}], not [{}]", width, height,
        fmt::join(wanted, ", "), fmt::join(shape, ", "));
  return {{width, height}, std::move(array.values)};
}

Text InputArguments::read_context(const DenoiserConfig& config) const {
  const NpyArray array = read_array(context, 2, "[tokens, width]");
  check(array.shape[1] == config.context_width,
        "the context in {} has a width of {}, but the model takes {}", context, array.shape[1],
        config.context_width);
  return text_of_context(array.values, array.shape[0]);
}

Edit InputArguments::read_edit(std::optional<PictureSize> size) const {
  Edit edit(size ? EditOptions{size->width, size->height, strength}
                 : EditOptions{.strength = strength});
  for (const std::string& file : pictures) {
    const Picture picture = read_picture(file);
    try {
      edit.add(picture);
    } catch (const Error& error) {
      throw Error(fmt::format("{}: {}", file, error.what()));
    }
  }
  return edit;
}

}  // namespace packdot::cli
