#include <nanobind/stl/function.h>

#include "devices.h"
#include "packdot/image_pipeline.h"

namespace packdot::python {
namespace {

namespace fs = std::filesystem;

struct SharedPipeline {
  std::shared_ptr<SharedDevice> device;
  ImagePipeline pipeline;
};

void open_pipeline(SharedPipeline* self, const ImageModel& model,
                   const std::shared_ptr<SharedDevice>& device, const std::string& type,
                   bool rotate, const QuantizeOptions& quantize, const std::string& text_type,
                   const std::vector<int>& text_layers, int text_tokens,
                   const std::optional<fs::path>& text_cache) {
  const ImageOptions options = {
      .denoiser = {{type}, rotate, quantize, text_cache.value_or(fs::path())},
      .text_type = text_type,
      .text_layers = text_layers,
      .text_tokens = text_tokens};
  new (self) SharedPipeline{device, unattended(device->turns, [&] {
                              return ImagePipeline(model, device->device, options);
                            })};
}

std::vector<float> floats_of(std::string_view name, nb::handle array) {
  Arrays arrays;
  const std::span<const float> values = arrays.span<float>(name, array, {DType::F32});
  return {values.begin(), values.end()};
}

nb::object generate(SharedPipeline& self, std::string_view prompt, nb::handle context, int width,
                    int height, std::optional<int> steps, uint64_t seed,
                    std::optional<float> guidance, nb::handle noise,
                    const std::function<void(int, int)>& progress) {
  const DenoiseOptions options = {.steps = steps,
                                  .seed = seed,
                                  .noise = floats_of("noise", noise),
                                  .guidance = guidance,
                                  .progress = progress};
  std::optional<Text> given;
  if (!context.is_none()) {
    given = text_of_context(floats_of("context", context), static_cast<int64_t>(nb::len(context)));
  }
  Picture picture = unattended(self.device->turns, [&] {
    const Text text = given ? *given : self.pipeline.text(prompt);
    return self.pipeline.generate(text, {width, height}, options).picture;
  });
  return to_numpy(std::move(picture.rgb),
                  {static_cast<size_t>(height), static_cast<size_t>(width), 3});
}

void write_picture(const fs::path& path, nb::handle array, int width, int height,
                   const std::vector<std::pair<std::string, std::string>>& texts) {
  Arrays arrays;
  const auto rgb = arrays.span<uint8_t>("picture", array, {DType::U8});
  std::vector<PngText> chunks;
  for (const auto& [keyword, text] : texts) chunks.push_back({keyword, text});
  unattended([&] { write_png(path, {{width, height}, {rgb.begin(), rgb.end()}}, chunks); });
}

}  // namespace

void bind_images(nb::module_& module) {
  nb::class_<SharedPipeline>(module, "ImagePipeline")
      .def("__init__", open_pipeline, "model"_a, "device"_a, "type"_a, "rotate"_a, "quantize"_a,
           "text_type"_a, "text_layers"_a, "text_tokens"_a, "text_cache"_a.none())
      .def_prop_ro("device_name",
                   [](SharedPipeline& self) { return self.pipeline.device().info().name; })
      .def_prop_ro(
          "context_width",
          [](SharedPipeline& self) { return self.pipeline.denoiser().config().context_width; })
      .def("noise_shape",
           [](SharedPipeline& self, int width, int height) {
             const LatentGrid grid = self.pipeline.grid_of({width, height});
             return std::tuple(self.pipeline.denoiser().config().latent_channels, grid.rows,
                               grid.cols);
           })
      .def("generate", generate, "prompt"_a, "context"_a.none(), "width"_a, "height"_a,
           "steps"_a.none(), "seed"_a, "guidance"_a.none(), "noise"_a.none(), "progress"_a.none());
  module.def("write_png", write_picture);
}

}  // namespace packdot::python
