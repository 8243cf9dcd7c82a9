#include <nlohmann/json.hpp>

#include "commands.h"
#include "image_inputs.h"
#include "image_options.h"
#include "image_parts.h"
#include "image_report.h"
#include "image_steps.h"
#include "packdot/files.h"
#include "packdot/image_pipeline.h"
#include "packdot/npy.h"
#include "support.h"
#include "terminal.h"
#include "text_file.h"

namespace packdot::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kMostPicturesOfACall = 1000;

/// A name without its folders.
std::string last_part(const std::string& path) {
  return (fs::path(path) / "").parent_path().filename().string();
}

class ImageCommand {
 public:
  explicit ImageCommand(Arguments& arguments)
      : arguments_(arguments),
        input_(arguments, "prompt"),
        inputs_(arguments),
        parts_(arguments),
        lora_(arguments, "A LoRA file to merge into its transformer"),
        shared_(arguments),
        steps_(arguments) {
    arguments.add("MODEL", &model_,
                  "A diffusers folder or hub name; or the transformer alone, as a folder, a "
                  "safetensors or GGUF file or a bundle");
    add_tokenizer(arguments, tokenizer_);
    arguments.add("--negative-prompt", &negative_prompt_,
                  "What guidance leads away from (default: the empty prompt)");
    arguments.add("-o,--output", &output_, "The PNG file to write");
    arguments
        .add("-n,--count", &count_, "Pictures, each with the next seed: OUT-1.png, OUT-2.png, ...")
        .range(1, kMostPicturesOfACall);
    arguments.add("--metadata", &metadata_, "Write the prompt into it too");
    arguments.add("--force", &shared_.force,
                  "Quantise even where that is likely to ruin the model");
    arguments.add("--latent", &latent_, "A .npy file to write the latent to: f32 [tokens, 128]");
    arguments.add("--text-type", &options_.text_type,
                  "The text encoder's type (default: follows --type)");
    arguments.add("--text-layers", &options_.text_layers, "The layers after which it is read")
        .range(1);
    arguments
        .add("--text-tokens", &options_.text_tokens, "The prompt is cut or padded to this many")
        .range(1);
    arguments.add("--text-cache", &text_cache_, "A folder that keeps the projections of prompts");
    arguments.add("--vae-tile", &options_.vae_tile,
                  "Larger pictures than this square go through the VAE in strips");
    arguments.add("--stop-after", &stop_.name,
                  "Print statistics at input_projection, double_blocks, double_block_I[_attn] or "
                  "single_block_I[_attn]");
    arguments.add("--text-values", &stop_.text_values, "Values of the text rows to take there")
        .range(0);
    arguments.add("--image-values", &image_values_, "The same for the image (default: all)")
        .range(0);
    arguments.add("--json", &json_, "Print the times, or the statistics, as JSON");
  }

  void run() {
    arguments_.parse();
    DenoiseOptions denoise = steps_.options(arguments_, !inputs_.noise.empty());
    denoise.profile = shared_.profile();
    denoise.progress = show_steps();
    options_.denoiser = shared_.options();
    options_.denoiser.text_cache = text_cache_;
    options_.lazy_text_encoder = true;
    options_.vae_encoder = !inputs_.pictures.empty();
    std::optional<PictureSize> size;
    if (arguments_.given(&shared_.size)) size = shared_.picture_size();
    if (arguments_.given(&image_values_)) stop_.image_values = image_values_;
    stop_.name = lower_case(stop_.name);
    check_usage(denoise.extent);
    const InputHold held = hold_inputs({input_.file == "-" ? "/dev/stdin" : input_.file},
                                       {hold_inputs(inputs_.files())});
    check_outputs(outputs());
    if (prompted()) prompt_ = input_.read(kMostPromptBytes);
    Edit edit = inputs_.read_edit(size);

    const Device device = shared_.device.open();
    const ImageModel model = open_model(denoise.guidance);
    // All that can be refused comes before the weights are loaded.
    check_outputs(outputs());
    warn_of_idle_options(model, denoise);
    const DenoiserConfig config = model.denoiser_config();
    const int token_side = model.token_pixels();
    if (options_.vae_encoder) model.check_vae_encoder();
    size_ = edit.size();
    if (!inputs_.noise.empty()) {
      InputArguments::Noise noise = inputs_.read_noise(config, token_side, size);
      denoise.noise = std::move(noise.values);
      if (std::exchange(size_, noise.size) != noise.size && !inputs_.pictures.empty())
        edit = inputs_.read_edit(size_);
    }
    const LatentGrid grid = {size_.height / token_side, size_.width / token_side};
    check_denoising(config, grid, denoise, stops() ? std::optional(stop_) : std::nullopt);
    Text text = prompted() ? Text() : inputs_.read_context(config);
    if (!prompted()) options_.text_tokens = text.tokens;

    ImagePipeline pipeline(model, device, options_);
    if (prompted()) text = pipeline.text(prompt_);
    text.projection = inputs_.projection;
    pipeline.add_pictures(edit, denoise);
    if (stops()) {
      print_stopped(pipeline.denoiser().inspect(text, grid, stop_, denoise), json_);
    } else {
      pipeline.add_negative_prompt(negative_prompt_, denoise);
      for (int i = 0; i < count_; ++i, ++denoise.seed) generate(pipeline, text, grid, denoise, i);
    }
    if (prompted()) input_.warn_of_unread_input();
  }

 private:
  bool stops() { return arguments_.given(&stop_.name); }
  bool prompted() const { return inputs_.context.empty(); }

  fs::path numbered(const fs::path& path, int index) const {
    if (count_ == 1 || path.empty()) return path;
    return fs::path(path).replace_filename(
        fmt::format("{}-{}{}", path.stem().string(), index + 1, path.extension().string()));
  }

  std::vector<fs::path> outputs() const {
    std::vector<fs::path> paths;
    for (int i = 0; i < count_; ++i)
      paths.insert(paths.end(), {numbered(output_, i), numbered(latent_, i)});
    return paths;
  }

  void generate(ImagePipeline& pipeline, const Text& text, LatentGrid grid,
                const DenoiseOptions& denoise, int index) {
    Denoiser& denoiser = pipeline.denoiser();
    const Denoised denoised = denoiser.denoise(text, grid, denoise);
    if (!latent_.empty()) {
      write_npy(numbered(latent_, index), denoised.latent,
                {grid.tokens(), denoiser.config().latent_channels});
    }
    double decode_milliseconds = 0;
    if (!output_.empty()) {
      Stopwatch stopwatch;
      const Picture picture = pipeline.decode(denoised.latent, grid);
      decode_milliseconds = 1e3 * stopwatch.lap();
      write_png(numbered(output_, index), picture, png_texts(denoise, denoiser.config()));
    }
    print_report(denoised.report, denoise.seed, decode_milliseconds, json_);
  }

  void check_usage(Extent extent) {
    if (!arguments_.given(&input_.text) && !arguments_.given(&input_.file) && prompted()) {
      throw UsageError("give --prompt or --file, or else --context");
    }
    if (count_ > 1 && (stops() || !inputs_.noise.empty()))
      throw UsageError("--count goes with neither --noise nor --stop-after");
    const bool writes = !output_.empty() || !latent_.empty();
    if (writes == (stops() || extent != Extent::Whole)) {
      throw UsageError(writes
                           ? "--stop-after and --only end the run before there is anything to write"
                           : "--output is required");
    }
  }

  void warn_of_idle_options(const ImageModel& model, const DenoiseOptions& denoise) {
    if (!stops()) arguments_.warn_of({&stop_.text_values, &image_values_}, "without --stop-after");
    if (output_.empty()) arguments_.warn_of({&metadata_}, "without --output");
    if (output_.empty() && inputs_.pictures.empty())
      arguments_.warn_of({&options_.vae_tile}, "without --output");
    if (!prompted())
      arguments_.warn_of({&input_.text, &input_.file, &options_.text_tokens, &metadata_},
                         "with --context");
    if (!model.text_encoder)
      arguments_.warn_of(
          {&parts_.text_encoder, &tokenizer_, &options_.text_type, &options_.text_layers},
          "with --context");
    if (denoise.extent == Extent::Text && text_cache_.empty())
      warn("--only text keeps nothing without --text-cache");
  }

  ImageModel open_model(std::optional<float> guidance) const {
    const auto open = [&](bool with_encoder) {
      OpenImageOptions options = parts_.options(lora_, tokenizer_, shared_.device.threads);
      options.with_text_encoder = with_encoder;
      return open_image_model(model_, options);
    };
    if (prompted()) return open(true);
    // Guidance needs the empty prompt's context too, and the transformer says what its default is.
    const ImageModel model = open(false);
    return model.denoiser_config().is_guided(guidance) ? open(true) : model;
  }

  /// Files appear by their names alone, since pictures get passed on.
  std::vector<PngText> png_texts(const DenoiseOptions& denoise, const DenoiserConfig& config) {
    nlohmann::ordered_json settings = {{"size", fmt::format("{}x{}", size_.width, size_.height)}};
    const auto name = [&](const char* key, const std::string& path) {
      if (!path.empty()) settings[key] = last_part(path);
    };
    name("model", model_);
    name("vae", parts_.vae);
    name("text_encoder", parts_.text_encoder);
    name("tokenizer", tokenizer_);
    name("context", inputs_.context);
    name("noise", inputs_.noise);
    name("text_projection", inputs_.projection);
    for (const std::string& path : lora_.paths) settings["lora"].push_back(last_part(path));
    // The names of a user's own pictures may say as much as a prompt.
    if (!inputs_.pictures.empty()) settings["images"] = inputs_.pictures.size();
    if (inputs_.noise.empty()) settings["seed"] = denoise.seed;
    settings["steps"] = denoise.times.empty() ? denoise.steps.value_or(config.default_steps())
                                              : std::ssize(denoise.times) - 1;
    if (!denoise.guidance && !config.distilled) settings["guidance"] = config.default_guidance();
    for (const auto& [option, text] : arguments_.texts_given()) {
      constexpr std::string_view kNoSetting[] = {
          "prompt",  "file",         "output",   "latent", "json",  "threads",        "text_cache",
          "profile", "profile_fine", "metadata", "image",  "count", "negative_prompt"};
      if (!settings.contains(option) && std::ranges::count(kNoSetting, option) == 0)
        settings[option] = text;
    }
    std::vector<PngText> texts = {
        {"Software", "packdot"},
        {"settings", settings.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)}};
    if (metadata_ && !prompt_.empty()) texts.push_back({"prompt", prompt_});
    if (metadata_ && !negative_prompt_.empty())
      texts.push_back({"negative_prompt", negative_prompt_});
    return texts;
  }

  Arguments& arguments_;
  TextArguments input_;
  InputArguments inputs_;
  PartArguments parts_;
  LoraArguments lora_;
  DenoiserArguments shared_;
  StepArguments steps_;
  ImageOptions options_;
  StopAfter stop_;
  int64_t image_values_ = 0;
  PictureSize size_;
  int count_ = 1;
  std::string model_, tokenizer_;
  std::string prompt_, negative_prompt_;
  std::string output_, latent_, text_cache_;
  bool metadata_ = false;
  bool json_ = false;
};

}  // namespace

void image_command(Arguments& arguments) { ImageCommand(arguments).run(); }

}  // namespace packdot::cli
