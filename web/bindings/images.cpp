#include <array>

#include "messages.h"
#include "models.h"
#include "packdot/image_pipeline.h"
#include "packdot/interrupt.h"
#include "support.h"

namespace packdot::web {
namespace {

void stop_if_cancelled() { check(!cancelled(), "cancelled"); }

class Images final : public Model {
 public:
  Images(ImageModel model, const Device& device, const ImageOptions& options)
      : vae_meter_(model.vae, "Loading the VAE"),
        transformer_meter_(model.transformer, "Loading the transformer"),
        encoder_meter_(*model.text_encoder, "Identifying the text encoder"),
        pipeline_(model, device, options) {
    device.synchronize();
    send("result", model_info(device, pipeline_.denoiser().weight_bytes()));
  }

  void call(std::string_view /*method*/, const Json& request) override {
    const InterruptScope scope(stop_if_cancelled);
    const PictureSize size = {count_of(request["width"], PictureSize().width),
                              count_of(request["height"], PictureSize().height)};
    check_picture_size(size);
    DenoiseOptions options;
    if (request["steps"]) options.steps = count_of(request["steps"], 0);
    options.seed = request["seed"].integer(0);
    if (request["guidance"]) options.guidance = request["guidance"].as<float>();
    Stopwatch stopwatch;
    options.progress = [&](int done, int steps) {
      stop_if_cancelled();
      const double seconds = stopwatch.lap();
      if (done > 0) send("step", {{"done", done}, {"total", steps}, {"seconds", seconds}});
    };

    const Text text = pipeline_.text(request["prompt"].text());
    encoder_meter_.restart("Loading the text encoder");
    const GeneratedImage image = pipeline_.generate(text, size, options);
    constexpr std::array kSources = {"memory", "cache", "file", "computed"};
    send("result",
         {{"width", size.width},
          {"height", size.height},
          {"textSource", kSources.at(static_cast<size_t>(image.report.text_source))},
          {"textSeconds", image.report.text / 1000},
          {"denoiseSeconds", image.report.total_steps / 1000},
          {"decodeSeconds", image.decode_milliseconds / 1000}},
         image.picture.rgb);
  }

 private:
  Meter vae_meter_;
  Meter transformer_meter_;
  Meter encoder_meter_;
  ImagePipeline pipeline_;
};

}  // namespace

std::unique_ptr<Model> load_images(const Json& request) {
  const Json paths = request["paths"];
  const auto open = [&](const char* key, const char* name, ImagePart part) {
    check(paths[key] || paths["pipeline"],
          "the {} is missing: give its files, or the folder of a pipeline", name);
    return open_image_part(paths[paths[key] ? key : "pipeline"].text(), part);
  };
  ImageModel model = {open("transformer", "transformer", ImagePart::Transformer),
                      open("vae", "VAE", ImagePart::Vae),
                      open("textEncoder", "text encoder", ImagePart::TextEncoder)};
  ImageOptions options = {
      .denoiser = {.types = {request["type"].maybe<std::string>().value_or("")},
                   .quantize = {.force = request["force"].maybe<bool>().value_or(false)},
                   .text_cache = request["cacheFolder"].maybe<std::string>().value_or("")},
      .text_type = request["textType"].maybe<std::string>().value_or(""),
      // The browser refuses to read a file that has changed since it was picked.
      .lazy_text_encoder = true};
  options.text_tokens = count_of(request["textTokens"], options.text_tokens);
  return std::make_unique<Images>(
      std::move(model), Device::open(request["device"].maybe<std::string>().value_or("webgpu")),
      options);
}

}  // namespace packdot::web
