#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "commands.h"
#include "image_options.h"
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

/// Drops the batch of one that PyTorch puts first.
NpyArray read_array(const std::string& path, size_t rank, std::string_view wanted) {
  NpyArray array = read_npy(path);
  if (array.shape.size() == rank + 1 && array.shape[0] == 1) array.shape.erase(array.shape.begin());
  check(array.shape.size() == rank && !array.values.empty(), "{} must be {}, not [{}]", path,
        wanted, fmt::join(array.shape, ", "));
  return array;
}

bool is_guided(const DenoiserConfig& config, std::optional<float> guidance) {
  return guidance.value_or(config.default_guidance()) != 1;
}

class ImageCommand {
 public:
  explicit ImageCommand(Arguments& arguments)
      : arguments_(arguments), input_(arguments, "prompt"), shared_(arguments), steps_(arguments) {
    arguments.add("MODEL", &model_,
                  "A diffusers folder or hub name; or the transformer alone, as a folder, a "
                  "safetensors or GGUF file or a bundle");
    arguments.add("--vae", &vae_, "The VAE, if it is not MODEL's");
    arguments.add("--text-encoder", &text_encoder_, "The Qwen3 text encoder, if it is not MODEL's");
    arguments.add("--context", &context_,
                  "A .npy file [tokens, width] in place of the text encoder");
    arguments.add("--noise", &noise_,
                  "A .npy file [128, height / 16, width / 16] in place of the seed");
    arguments.add("-o,--output", &output_, "The PNG file to write");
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
    arguments.add("--text-projection", &projection_,
                  "A raw f32 file that holds this prompt's projection");
    arguments.add("--vae-tile", &options_.vae_tile,
                  "Larger pictures than this square are decoded in tiles");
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
    DenoiseOptions denoise = steps_.options(arguments_, !noise_.empty());
    denoise.profile = shared_.profile();
    denoise.progress = show_steps();
    options_.denoiser = shared_.options();
    options_.denoiser.text_cache = text_cache_;
    options_.lazy_text_encoder = true;
    size_ = shared_.picture_size();
    if (arguments_.given(&image_values_)) stop_.image_values = image_values_;
    stop_.name = lower_case(stop_.name);
    check_usage(denoise.extent);
    const InputHold inputs = hold_inputs(
        {input_.file == "-" ? "/dev/stdin" : input_.file, context_, noise_, projection_});
    check_outputs({output_, latent_});
    if (context_.empty()) prompt_ = input_.read(kMostPromptBytes);

    const Device device = shared_.device.open();
    const ImageModel model = open_model(denoise.guidance);
    // All that can be refused comes before the weights are loaded.
    check_outputs({output_, latent_});
    warn_of_idle_options(model, denoise);
    const DenoiserConfig config = model.denoiser_config();
    const int token_side = model.token_pixels();
    if (!noise_.empty()) denoise.noise = read_noise(config, token_side);
    const LatentGrid grid = {size_.height / token_side, size_.width / token_side};
    check_denoising(config, grid, denoise, stops() ? std::optional(stop_) : std::nullopt);
    Text text = context_.empty() ? Text() : read_context(config);
    if (!context_.empty()) options_.text_tokens = text.tokens;

    ImagePipeline pipeline(model, device, options_);
    if (context_.empty()) text = pipeline.text(prompt_);
    text.projection = projection_;
    if (stops()) {
      print_stopped(pipeline.denoiser().inspect(text, grid, stop_, denoise), json_);
    } else {
      generate(pipeline, text, grid, denoise);
    }
    if (context_.empty()) input_.warn_of_unread_input();
  }

 private:
  bool stops() { return arguments_.given(&stop_.name); }

  void generate(ImagePipeline& pipeline, const Text& text, LatentGrid grid,
                DenoiseOptions denoise) {
    Denoiser& denoiser = pipeline.denoiser();
    if (is_guided(denoiser.config(), denoise.guidance)) denoise.empty = pipeline.text("");
    const Denoised denoised = denoiser.denoise(text, grid, denoise);
    if (!latent_.empty()) {
      write_npy(latent_, denoised.latent, {grid.tokens(), denoiser.config().latent_channels});
    }
    double decode_milliseconds = 0;
    if (!output_.empty()) {
      Stopwatch stopwatch;
      const Picture picture = pipeline.decode(denoised.latent, grid);
      decode_milliseconds = 1e3 * stopwatch.lap();
      write_png(output_, picture, png_texts(denoise, denoiser.config()));
    }
    print_report(denoised.report, denoise.seed, decode_milliseconds, json_);
  }

  void check_usage(Extent extent) {
    if (!arguments_.given(&input_.text) && !arguments_.given(&input_.file) && context_.empty()) {
      throw UsageError("give --prompt or --file, or else --context");
    }
    const bool writes = !output_.empty() || !latent_.empty();
    if (writes == (stops() || extent != Extent::Whole)) {
      throw UsageError(writes
                           ? "--stop-after and --only end the run before there is anything to write"
                           : "--output is required");
    }
  }

  void warn_of_idle_options(const ImageModel& model, const DenoiseOptions& denoise) {
    if (!stops()) arguments_.warn_of({&stop_.text_values, &image_values_}, "without --stop-after");
    if (output_.empty()) arguments_.warn_of({&metadata_, &options_.vae_tile}, "without --output");
    if (!context_.empty())
      arguments_.warn_of({&input_.text, &input_.file, &options_.text_tokens, &metadata_},
                         "with --context");
    if (!model.text_encoder)
      arguments_.warn_of({&text_encoder_, &options_.text_type, &options_.text_layers},
                         "with --context");
    if (denoise.extent == Extent::Text && text_cache_.empty())
      warn("--only text keeps nothing without --text-cache");
  }

  ImageModel open_model(std::optional<float> guidance) const {
    const auto open = [&](bool with_encoder) {
      return open_image_model(model_, {.vae = vae_,
                                       .text_encoder = text_encoder_,
                                       .with_text_encoder = with_encoder,
                                       .progress = show_progress("downloading")});
    };
    if (context_.empty()) return open(true);
    // Guidance needs the empty prompt's context too, and the transformer says what its default is.
    const ImageModel model = open(false);
    return is_guided(model.denoiser_config(), guidance) ? open(true) : model;
  }

  /// Sets the size too, unless it was given.
  std::vector<float> read_noise(const DenoiserConfig& config, int token_side) {
    NpyArray noise = read_array(noise_, 3, "[channels, rows, columns]");
    const std::vector<int64_t>& shape = noise.shape;
    if (!arguments_.given(&shared_.size) && shape[1] * shape[2] <= kMostImageTokens) {
      size_ = {static_cast<int>(shape[2]) * token_side, static_cast<int>(shape[1]) * token_side};
    }
    const std::vector<int64_t> wanted = {config.latent_channels, size_.height / token_side,
                                         size_.width / token_side};
    check(shape == wanted, "the noise for {}x{} must be [{}], not [{}]", size_.width, size_.height,
          fmt::join(wanted, ", "), fmt::join(shape, ", "));
    return std::move(noise.values);
  }

  Text read_context(const DenoiserConfig& config) const {
    const NpyArray context = read_array(context_, 2, "[tokens, width]");
    check(context.shape[1] == config.context_width,
          "the context in {} has a width of {}, but the model takes {}", context_, context.shape[1],
          config.context_width);
    return text_of_context(context.values, context.shape[0]);
  }

  /// Files appear by their names alone, since pictures get passed on.
  std::vector<PngText> png_texts(const DenoiseOptions& denoise, const DenoiserConfig& config) {
    nlohmann::ordered_json settings = {{"size", fmt::format("{}x{}", size_.width, size_.height)}};
    const auto name = [&](const char* key, const std::string& path) {
      if (!path.empty()) settings[key] = (fs::path(path) / "").parent_path().filename().string();
    };
    name("model", model_);
    name("vae", vae_);
    name("text_encoder", text_encoder_);
    name("context", context_);
    name("noise", noise_);
    name("text_projection", projection_);
    if (noise_.empty()) settings["seed"] = denoise.seed;
    settings["steps"] = denoise.times.empty() ? denoise.steps.value_or(config.default_steps())
                                              : std::ssize(denoise.times) - 1;
    if (!denoise.guidance && !config.distilled) settings["guidance"] = config.default_guidance();
    for (const auto& [option, text] : arguments_.texts_given()) {
      constexpr std::string_view kNoSetting[] = {"prompt",       "file",    "output",     "latent",
                                                 "json",         "threads", "text_cache", "profile",
                                                 "profile_fine", "metadata"};
      if (!settings.contains(option) && std::ranges::count(kNoSetting, option) == 0)
        settings[option] = text;
    }
    std::vector<PngText> texts = {
        {"Software", "packdot"},
        {"settings", settings.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)}};
    if (metadata_ && !prompt_.empty()) texts.push_back({"prompt", prompt_});
    return texts;
  }

  Arguments& arguments_;
  TextArguments input_;
  DenoiserArguments shared_;
  StepArguments steps_;
  ImageOptions options_;
  StopAfter stop_;
  int64_t image_values_ = 0;
  PictureSize size_;
  std::string model_, vae_, text_encoder_;
  std::string prompt_, context_, noise_, projection_;
  std::string output_, latent_, text_cache_;
  bool metadata_ = false;
  bool json_ = false;
};

}  // namespace

void image_command(Arguments& arguments) { ImageCommand(arguments).run(); }

}  // namespace packdot::cli
