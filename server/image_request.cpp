#include "image_request.h"

#include <algorithm>
#include <array>
#include <random>

#include "base64.h"
#include "form.h"
#include "settings.h"

namespace packdot::server {
namespace {

constexpr int kMostPictures = 10;
constexpr size_t kLongestNumber = 32;
constexpr size_t kMostPromptBytes = 128 << 10;

std::string text_of(const Json& field, std::string_view fallback) {
  return field.maybe<std::string>().value_or(std::string(fallback));
}

std::string prompt_of(const Json& field) {
  std::string prompt = field.text();
  check(prompt.size() <= kMostPromptBytes, "{} has more than {} KiB", field.path(),
        kMostPromptBytes >> 10);
  return prompt;
}

EditOptions edit_options(const Json& body) {
  EditOptions options = {.strength = body["strength"].maybe<float>()};
  if (const std::string size = text_of(body["size"], "auto"); size != "auto") {
    const std::optional<PictureSize> parsed = parse_picture_size(size);
    if (!parsed) throw Error(R"(size must be "auto" or like "1024x768")");
    options.width = parsed->width;
    options.height = parsed->height;
  }
  return options;
}

/// The server fetches nothing that a request names.
std::string file_in(const Json& picture) {
  constexpr std::string_view kData = ";base64,";
  const std::string url = picture["image_url"].text();
  const size_t mark = url.find(kData);
  check(url.starts_with("data:") && mark != url.npos, "image_url must be a data: URL in base64");
  return from_base64(std::string_view(url).substr(mark + kData.size()));
}

void add_pictures(const Json& body, std::span<const std::string_view> files, Edit& edit) {
  const auto add = [&](std::string_view file) {
    edit.add(decode_picture(std::as_bytes(std::span(file))));
  };
  try {
    for (const std::string_view file : files) add(file);
    for (const Json& picture : body["images"].items()) add(file_in(picture));
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    throw Error(fmt::format("image {}: {}", edit.pictures().size() + 1, error.what()));
  }
}

}  // namespace

ImageForm read_image_form(std::string_view content_type, std::string_view body) {
  constexpr auto kNotText =
      std::to_array<std::string_view>({"n", "seed", "num_inference_steps", "guidance_scale",
                                       "strength", "stream", "partial_images"});
  ImageForm form;
  Value fields = Value::object();
  for (const auto& [name, data] : parse_form(content_type, body)) {
    if (name == "image" || name.starts_with("image[")) {
      form.files.push_back(data);
    } else if (std::ranges::count(kNotText, name) > 0 && data.size() <= kLongestNumber &&
               Value::accept(data)) {
      fields[std::string(name)] = Value::parse(data);
    } else {
      fields[std::string(name)] = data;
    }
  }
  form.json = to_text(fields);
  return form;
}

ImageRequest read_image_request(const Json& body, std::span<const std::string_view> files,
                                bool edits, const DenoiserConfig& config) {
  refuse_fields(body, {"mask", "stream", "partial_images", "image"});
  check(text_of(body["output_format"], "png") == "png", R"(output_format must be "png")");
  check(text_of(body["background"], "auto") != "transparent",
        "a transparent background is not supported");
  const std::string form = text_of(body["response_format"], "b64_json");
  check(form == "b64_json" || form == "url", R"(response_format must be "b64_json" or "url")");
  ImageRequest request = {
      .prompt = prompt_of(body["prompt"]),
      .negative_prompt = body["negative_prompt"] ? prompt_of(body["negative_prompt"]) : "",
      .edit = Edit(edit_options(body)),
      .options = {.steps = body["num_inference_steps"].maybe<int>(),
                  .seed = body["seed"].maybe<uint64_t>().value_or(std::random_device()()),
                  .guidance = body["guidance_scale"].maybe<float>()},
      .count = body["n"] ? static_cast<int>(body["n"].integer(1, kMostPictures)) : 1,
      .as_url = form == "url"};
  check(request.negative_prompt.empty() || config.is_guided(request.options.guidance),
        "negative_prompt needs a guidance_scale other than 1");
  check(edits == (!files.empty() || !body["images"].items().empty()), "{}",
        edits ? "an edit needs an image" : "images as input go to /v1/images/edits");
  check(edits || !body["strength"], "strength goes to /v1/images/edits, with an image");
  add_pictures(body, files, request.edit);
  const auto [width, height] = request.edit.size();
  check_denoising(config, {height / kTokenPixels, width / kTokenPixels}, request.options);
  return request;
}

Value image_response(const ImageRequest& request, std::span<const Picture> pictures) {
  const auto [width, height] = request.edit.size();
  Value response = {{"created", seconds_now()},
                    {"output_format", "png"},
                    {"size", fmt::format("{}x{}", width, height)}};
  uint64_t seed = request.options.seed;
  for (const Picture& picture : pictures) {
    const std::string file = to_base64(encode_png(picture));
    response["data"].push_back(
        {request.as_url ? Value{"url", "data:image/png;base64," + file} : Value{"b64_json", file},
         {"seed", seed++}});
  }
  return response;
}

}  // namespace packdot::server
