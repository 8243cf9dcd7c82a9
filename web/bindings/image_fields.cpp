#include "image_fields.h"

#include <array>

#include "models.h"
#include "support.h"

namespace packdot::web {
namespace {

std::string text_or_none(const Json& field) { return field.maybe<std::string>().value_or(""); }

std::optional<LateBlocks> late_blocks(const Json& late) {
  if (!late) return std::nullopt;
  return LateBlocks{late["step"].as<int>(), late["block"].as<int>()};
}

Profile profile_of(const Json& field) {
  const std::string name = text_or_none(field);
  check(!field || name == "phases" || name == "fine", R"(profile must be "phases" or "fine")");
  return !field ? Profile::Off : name == "fine" ? Profile::Fine : Profile::Phases;
}

}  // namespace

ImageOptions loading_options(const Json& request) {
  ImageOptions options = {
      .denoiser = {.types = {text_or_none(request["type"])},
                   .rotate = request["rotate"].maybe<bool>().value_or(false),
                   .quantize = {.group = count_of(request["group"], QuantizeOptions().group),
                                .force = request["force"].maybe<bool>().value_or(false)},
                   .text_cache = text_or_none(request["cacheFolder"])},
      .text_type = text_or_none(request["textType"]),
      // The browser refuses to read a file that has changed since it was picked.
      .lazy_text_encoder = true};
  options.text_tokens = count_of(request["textTokens"], options.text_tokens);
  options.vae_tile = count_of(request["vaeTile"], options.vae_tile);
  if (request["textLayers"]) options.text_layers.clear();
  for (const Json& layer : request["textLayers"].items())
    options.text_layers.push_back(layer.as<int>());
  for (const auto& [group, type] : request["linears"].fields()) {
    std::string* const field = options.denoiser.types.of_group(group);
    if (field == nullptr)
      throw Error(fmt::format("a key of linears is {}, not {:.100}", kLinearGroups, group));
    *field = type.text();
  }
  return options;
}

DenoiseOptions denoise_options(const Json& request) {
  DenoiseOptions options = {.steps = request["steps"].maybe<int>(),
                            .seed = static_cast<uint64_t>(count_of(request["seed"], 0, 0)),
                            .guidance = request["guidance"].maybe<float>(),
                            .reuse_period = count_of(request["reuse"], 1),
                            .reuse_beta = request["ab2"].maybe<float>().value_or(0),
                            .skip = late_blocks(request["skip"]),
                            .tail_delta = late_blocks(request["tailDelta"]),
                            .double_blocks = request["doubleBlocks"].maybe<int>(),
                            .single_blocks = request["singleBlocks"].maybe<int>(),
                            .profile = profile_of(request["profile"])};
  if (request["noise"]) options.noise = floats_of(request["noise"]);
  for (const Json& time : request["times"].items()) options.times.push_back(time.as<float>());
  check(!request["times"] || (!options.steps && !options.times.empty()),
        "give either steps or at least two times");
  for (const Json& reference : request["references"].items())
    options.references.push_back(latent_of(reference));
  if (request["start"]) {
    options.start = latent_of(request["start"]).values;
    options.strength = request["strength"].as<float>();
  }
  return options;
}

Edit edit_of(const Json& request) {
  EditOptions options = {request["width"].maybe<int>(), request["height"].maybe<int>()};
  if (const Json start = request["start"]) {
    const auto side = [&](const char* key, std::optional<int> given) {
      const int own = static_cast<int>(start[key].integer(1, kMostImageTokens)) * kTokenPixels;
      check(given.value_or(own) == own, "the size must be that of the start");
      return own;
    };
    options = {side("cols", options.width), side("rows", options.height)};
  } else {
    options.strength = request["strength"].maybe<float>();
  }
  Edit edit(options);
  for (const Json& image : request["images"].items()) edit.add(picture_of(image));
  return edit;
}

Picture picture_of(const Json& image) {
  return on_white(levels_of(image["rgba"]), {image["width"].as<int>(), image["height"].as<int>()});
}

Latent latent_of(const Json& latent) {
  return {{latent["rows"].as<int>(), latent["cols"].as<int>()}, floats_of(latent["values"])};
}

Message message_of(const Picture& picture) {
  return {{"width", picture.width}, {"height", picture.height}, {"rgb", typed_array(picture.rgb)}};
}

Message message_of(LatentGrid grid, std::span<const float> latent) {
  return {{"rows", grid.rows}, {"cols", grid.cols}, {"values", typed_array(latent)}};
}

Message message_of(const Snapshot& snapshot) {
  const Statistics& all = snapshot.statistics;
  return {{"rows", snapshot.rows},
          {"cols", snapshot.cols},
          {"values", typed_array(snapshot.values)},
          {"finite", all.finite},
          {"nonFinite", all.non_finite},
          {"min", all.min},
          {"max", all.max},
          {"mean", all.mean},
          {"deviation", all.deviation}};
}

Message message_of(const DenoiseReport& report) {
  constexpr std::array kSources = {"memory", "cache", "file", "computed"};
  Message phases = Message::object();
  for (const auto& [phase, milliseconds] : report.phases) phases[phase] = milliseconds / 1000;
  return {{"textSource", kSources.at(static_cast<size_t>(report.text_source))},
          {"textSeconds", report.text / 1000},
          {"denoiseSeconds", report.total_steps / 1000},
          {"phaseSeconds", phases},
          {"reusedSteps", report.reused_steps},
          {"skippedBlocks", report.skipped_blocks},
          {"replacedBlocks", report.replaced_blocks}};
}

}  // namespace packdot::web
