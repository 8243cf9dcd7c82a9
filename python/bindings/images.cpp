#include <nanobind/stl/function.h>

#include "devices.h"
#include "downloads.h"
#include "packdot/open_model.h"
#include "pictures.h"

namespace packdot::python {
namespace {

namespace fs = std::filesystem;
using Pair = std::pair<int, int>;

struct SharedPipeline {
  template <class Work>
  auto in_turn(Work work) {
    return unattended(device->turns, std::move(work));
  }

  std::shared_ptr<SharedDevice> device;
  ImagePipeline pipeline;
};

ImageModel open_images(const fs::path& name, const std::optional<fs::path>& vae,
                       const std::optional<fs::path>& text_encoder, bool with_text_encoder,
                       const std::optional<fs::path>& tokenizer,
                       const std::vector<std::pair<fs::path, float>>& loras) {
  OpenImageOptions options = {vae.value_or(""), text_encoder.value_or(""), with_text_encoder,
                              downloads(), tokenizer.value_or("")};
  for (const auto& [path, scale] : loras) options.loras.push_back({path, scale});
  try {
    return open_image_model(name.string(), options);
  } catch (const MissingPart& missing) {
    throw std::invalid_argument(fmt::format("{} is only the transformer, so {} is needed",
                                            name.string(), folder_of(missing.part)));
  }
}

void open_pipeline(SharedPipeline* self, const ImageModel& model,
                   const std::shared_ptr<SharedDevice>& device, const std::string& type,
                   const std::vector<std::pair<std::string, std::string>>& linears, bool rotate,
                   const QuantizeOptions& quantize, const std::string& text_type,
                   const std::vector<int>& text_layers, int text_tokens,
                   const std::optional<fs::path>& text_cache, int vae_tile) {
  ImageOptions options = {.denoiser = {{type}, rotate, quantize, text_cache.value_or(fs::path())},
                          .text_type = text_type,
                          .text_layers = text_layers,
                          .text_tokens = text_tokens,
                          .vae_tile = vae_tile};
  for (const auto& [group, own] : linears) {
    std::string* const field = options.denoiser.types.of_group(group);
    if (field == nullptr)
      throw std::invalid_argument(
          fmt::format("a key of linears is {}, not {}", kLinearGroups, group));
    *field = own;
  }
  new (self) SharedPipeline{device, unattended(device->turns, [&] {
                              return ImagePipeline(model, device->device, options);
                            })};
}

std::vector<float> floats_of(std::string_view name, nb::handle array) {
  Arrays arrays;
  const std::span<const float> values = arrays.span<float>(name, array, {DType::F32});
  return {values.begin(), values.end()};
}

/// From [rows, cols, channels].
Latent latent_of(nb::handle array) {
  const auto [rows, cols, channels] = nb::cast<std::tuple<int, int, int>>(array.attr("shape"));
  return {{rows, cols}, floats_of("latent", array)};
}

nb::object latent_array(std::vector<float> values, LatentGrid grid) {
  const size_t channels = values.size() / grid.tokens();
  return to_numpy(std::move(values),
                  {static_cast<size_t>(grid.rows), static_cast<size_t>(grid.cols), channels});
}

nb::dict fields_of(const DenoiseReport& report) {
  nb::dict milliseconds;
  for (const auto& [name, time] : {std::pair("load", report.load),
                                   {"setup", report.setup},
                                   {"text", report.text},
                                   {"total_steps", report.total_steps},
                                   {"median_step", report.median_step},
                                   {"read_back", report.read_back}})
    milliseconds[name] = time;
  nb::dict fields;
  fields["milliseconds"] = milliseconds;
  fields["phases"] = nb::dict();
  for (const auto& [phase, time] : report.phases) fields["phases"][phase.c_str()] = time;
  fields["text_source"] = name_of(report.text_source);
  fields["reused_steps"] = report.reused_steps;
  fields["skipped_blocks"] = report.skipped_blocks;
  fields["replaced_blocks"] = report.replaced_blocks;
  return fields;
}

nb::object snapshot_array(Snapshot snapshot) {
  return to_numpy(std::move(snapshot.values),
                  {static_cast<size_t>(snapshot.rows), static_cast<size_t>(snapshot.cols)});
}

void bind_denoise_options(nb::module_& module) {
  using Options = DenoiseOptions;
  const auto late = [](const std::optional<Pair>& from) {
    return from ? std::optional(LateBlocks{from->first, from->second}) : std::nullopt;
  };
  nb::class_<Options>(module, "DenoiseOptions")
      .def(
          "__init__",
          [late](Options* self, std::optional<int> steps, const std::vector<float>& times,
                 std::optional<float> guidance, int reuse, float ab2, std::optional<Pair> skip,
                 std::optional<Pair> tail_delta, std::optional<int> double_blocks,
                 std::optional<int> single_blocks, int profile,
                 const std::function<void(int, int)>& progress) {
            new (self) Options{.steps = steps,
                               .times = times,
                               .guidance = guidance,
                               .reuse_period = reuse,
                               .reuse_beta = ab2,
                               .skip = late(skip),
                               .tail_delta = late(tail_delta),
                               .double_blocks = double_blocks,
                               .single_blocks = single_blocks,
                               .profile = static_cast<Profile>(profile),
                               .progress = progress};
          },
          "steps"_a.none(), "times"_a, "guidance"_a.none(), "reuse"_a, "ab2"_a, "skip"_a.none(),
          "tail_delta"_a.none(), "double_blocks"_a.none(), "single_blocks"_a.none(), "profile"_a,
          "progress"_a.none())
      .def_rw("seed", &Options::seed)
      .def("set_noise",
           [](Options& self, nb::handle noise) { self.noise = floats_of("noise", noise); })
      .def("set_start",
           [](Options& self, nb::handle latent, float strength) {
             self.start = latent_of(latent).values;
             self.strength = strength;
           })
      .def("add_reference",
           [](Options& self, nb::handle latent) { self.references.push_back(latent_of(latent)); });
}

void bind_denoising(nb::class_<SharedPipeline>& pipeline) {
  using Self = SharedPipeline;
  pipeline
      .def("complete",
           [](Self& self, const Edit& edit, std::string_view negative, DenoiseOptions& options) {
             self.in_turn([&] {
               self.pipeline.add_pictures(edit, options);
               self.pipeline.add_negative_prompt(negative, options);
             });
           })
      .def("denoise",
           [](Self& self, const Text& text, Pair size, const DenoiseOptions& options) {
             const LatentGrid grid = {size.first, size.second};
             Denoised result = self.in_turn(
                 [&] { return self.pipeline.denoiser().denoise(text, grid, options); });
             return std::pair(latent_array(std::move(result.latent), grid),
                              fields_of(result.report));
           })
      .def("inspect",
           [](Self& self, const Text& text, Pair size, const DenoiseOptions& options,
              const std::string& name) {
             Stopped stopped = self.in_turn([&] {
               return self.pipeline.denoiser().inspect(text, {size.first, size.second},
                                                       {name, INT64_MAX}, options);
             });
             return std::pair(snapshot_array(std::move(stopped.text)),
                              snapshot_array(std::move(stopped.image)));
           })
      .def("predict", [](Self& self, const Text& text, nb::handle array, float time,
                         const std::vector<nb::object>& others) {
        const Latent latent = latent_of(array);
        std::vector<Latent> references;
        for (const nb::object& other : others) references.push_back(latent_of(other));
        return latent_array(self.in_turn([&] {
          return self.pipeline.denoiser().predict(text, latent.grid, latent.values, time,
                                                  references);
        }),
                            latent.grid);
      });
}

}  // namespace

void bind_images(nb::module_& module) {
  using Self = SharedPipeline;
  nb::class_<ImageModel>(module, "ImageModel")
      .def_static("open", open_images, "name"_a, "vae"_a.none(), "text_encoder"_a.none(),
                  "with_text_encoder"_a, "tokenizer"_a.none(), "loras"_a, WithoutGil());
  nb::class_<Text>(module, "Text").def_static("of_context", [](nb::handle context) {
    return text_of_context(floats_of("context", context), static_cast<int64_t>(nb::len(context)));
  });
  module.def("denoise_schedule", denoise_schedule);
  bind_denoise_options(module);

  nb::class_<Self> pipeline(module, "ImagePipeline");
  pipeline
      .def("__init__", open_pipeline, "model"_a, "device"_a, "type"_a, "linears"_a, "rotate"_a,
           "quantize"_a, "text_type"_a, "text_layers"_a, "text_tokens"_a, "text_cache"_a.none(),
           "vae_tile"_a)
      .def_prop_ro("device_name", [](Self& self) { return self.pipeline.device().info().name; })
      .def_prop_ro("context_width",
                   [](Self& self) { return self.pipeline.denoiser().config().context_width; })
      .def_prop_ro("latent_channels",
                   [](Self& self) { return self.pipeline.denoiser().config().latent_channels; })
      .def("grid",
           [](Self& self, int width, int height) {
             const LatentGrid grid = self.pipeline.grid_of({width, height});
             return Pair(grid.rows, grid.cols);
           })
      .def("text",
           [](Self& self, std::string_view prompt) {
             return self.in_turn([&] { return self.pipeline.text(prompt); });
           })
      .def("encode",
           [](Self& self, nb::handle array) {
             const Picture picture = picture_of(array);
             Latent latent = self.in_turn([&] { return self.pipeline.encode(picture); });
             return latent_array(std::move(latent.values), latent.grid);
           })
      .def("decode", [](Self& self, nb::handle array) {
        const Latent latent = latent_of(array);
        return to_numpy(
            self.in_turn([&] { return self.pipeline.decode(latent.values, latent.grid); }));
      });
  bind_denoising(pipeline);
}

}  // namespace packdot::python
