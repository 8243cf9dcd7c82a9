#include "image_fields.h"
#include "models.h"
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

  void call(std::string_view method, const Json& request) override {
    const InterruptScope scope(stop_if_cancelled);
    if (method == "encode") {
      const Latent latent = pipeline_.encode(picture_of(request["image"]));
      send("result", message_of(latent.grid, latent.values));
    } else if (method == "decode") {
      const Latent latent = latent_of(request["latent"]);
      send("result", message_of(pipeline_.decode(latent.values, latent.grid)));
    } else if (method == "predict") {
      const Latent latent = latent_of(request["latent"]);
      const std::vector<float> velocity = pipeline_.denoiser().predict(
          text_of(request), latent.grid, latent.values, request["time"].as<float>(),
          denoise_options(request).references);
      send("result", message_of(latent.grid, velocity));
    } else {
      run_steps(method == "inspect", request);
    }
  }

 private:
  Text text_of(const Json& request) {
    Text text;
    if (request["context"]) {
      check(!request["prompt"], "give either a prompt or a context");
      std::vector<float> context = floats_of(request["context"]);
      const int64_t tokens = std::ssize(context) / pipeline_.denoiser().config().context_width;
      text = text_of_context(std::move(context), tokens);
    } else {
      text = pipeline_.text(request["prompt"].text());
    }
    encoder_meter_.restart("Loading the text encoder");
    return text;
  }

  void run_steps(bool inspects, const Json& request) {
    const Edit edit = edit_of(request);
    const LatentGrid grid = pipeline_.grid_of(edit.size());
    DenoiseOptions options = denoise_options(request);
    Stopwatch stopwatch;
    options.progress = [&](int done, int steps) {
      stop_if_cancelled();
      const double seconds = stopwatch.lap();
      if (done > 0) send("step", {{"done", done}, {"total", steps}, {"seconds", seconds}});
    };
    const Text text = text_of(request);
    pipeline_.add_pictures(edit, options);
    if (inspects) {
      StopAfter stop = {request["stopAfter"].text()};
      stop.text_values = request["textValues"].maybe<int64_t>().value_or(stop.text_values);
      stop.image_values = request["imageValues"].maybe<int64_t>().value_or(stop.image_values);
      const Stopped stopped = pipeline_.denoiser().inspect(text, grid, stop, options);
      return send("result",
                  {{"text", message_of(stopped.text)}, {"image", message_of(stopped.image)}});
    }
    pipeline_.add_negative_prompt(request["negativePrompt"].maybe<std::string>().value_or(""),
                                  options);
    const Denoised denoised = pipeline_.denoiser().denoise(text, grid, options);
    Message result = message_of(denoised.report);
    result["latent"] = message_of(grid, denoised.latent);
    send("result", result);
  }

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
    return open_image_part(paths[paths[key] ? key : "pipeline"].text(), part,
                           paths["tokenizer"].maybe<std::string>().value_or(""));
  };
  ImageModel model = {
      merge_loras(open("transformer", "transformer", ImagePart::Transformer), loras_of(request)),
      open("vae", "VAE", ImagePart::Vae),
      open("textEncoder", "text encoder", ImagePart::TextEncoder)};
  return std::make_unique<Images>(
      std::move(model), Device::open(request["device"].maybe<std::string>().value_or("webgpu")),
      loading_options(request));
}

}  // namespace packdot::web
