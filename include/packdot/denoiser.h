// The transformer of FLUX.2 klein and the loop around it: from noise and a text to a latent.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "packdot/checkpoint.h"
#include "packdot/device.h"
#include "packdot/export.h"
#include "packdot/warning.h"

namespace packdot {

/// The side of the square of pixels that a latent token stands for.
inline constexpr int kTokenPixels = 16;
inline constexpr int64_t kMostImageTokens = 1 << 16;
inline constexpr int kMostSteps = 1000;

/// The defaults are those of klein 4B.
struct DenoiserConfig {
  int width = 3072;
  int head_size = 128;
  int mlp_width = 9216;
  int double_blocks = 5;
  int single_blocks = 20;
  int latent_channels = 128;
  int context_width = 7680;
  int time_channels = 256;
  bool distilled = true;  ///< false for the base model

  int default_steps() const { return distilled ? 4 : 50; }
  float default_guidance() const { return distilled ? 1.0F : 4.0F; }
  /// Whether a step then also evaluates DenoiseOptions::empty.
  bool is_guided(std::optional<float> guidance) const {
    return guidance.value_or(default_guidance()) != 1;
  }
};

inline constexpr std::string_view kLinearGroups =
    "double, single_qkv, single_mlp, single_output, conditioning or ends";

/// How each group of linears is stored and multiplied: "bf16" for no quantisation, "w8a8", "w4a16",
/// "w4a8", "w4a8_row", or the name of a format. An empty one takes its default.
struct PACKDOT_API LinearTypes {
  /// The default of the next four. Its own is W8A8 for floats, and otherwise what the file has.
  std::string blocks;
  std::string double_blocks;
  std::string single_qkv;
  std::string single_mlp;
  std::string single_output;
  /// These two are not quantised unless their file is.
  std::string conditioning;  ///< the time embedding and the modulations
  std::string ends;          ///< the projections of the latent and the text, and the output

  /// The field for one of kLinearGroups, or null.
  std::string* of_group(std::string_view name);
};

/// Refuses a name that is no type.
PACKDOT_API void check_linear_types(const LinearTypes& types);

struct DenoiserOptions {
  LinearTypes types;
  bool rotate = false;  ///< gives W8A8 linears a Linear::rotation, against outliers
  QuantizeOptions quantize;
  std::filesystem::path text_cache;  ///< a folder that keeps text projections between runs
  Warn warn = emit_warning;
};

/// A latent has a token for every 16×16 pixels, in reading order.
struct LatentGrid {
  int rows = 64;
  int cols = 64;

  int64_t tokens() const { return int64_t{rows} * cols; }
  bool operator==(const LatentGrid&) const = default;
};

struct Latent {
  LatentGrid grid;
  std::vector<float> values;  ///< [grid.tokens(), latent_channels]
};

/// What a picture is conditioned on.
struct Text {
  int tokens = 512;
  /// Gives [tokens, context_width]. It is called only if the projection is found nowhere.
  std::function<std::vector<float>()> context;
  /// Must differ whenever the context does. If it is empty, nothing is kept.
  std::string key;
  /// Optional: a file of [tokens, width] raw f32 that holds the projection. It is never cached.
  std::filesystem::path projection;
};

/// The Text of a caller's own context, [tokens, context_width], which it checks and makes a key
/// for.
PACKDOT_API Text text_of_context(std::vector<float> context, int64_t tokens);

/// Where a text's projection came from.
enum class TextSource : uint8_t { Memory, Disk, File, Computed };

constexpr const char* name_of(TextSource source) {
  constexpr const char* kNames[] = {"memory", "disk", "file", "computed"};
  return kNames[static_cast<size_t>(source)];
}

/// The late steps and late single blocks that an approximation applies to.
struct LateBlocks {
  int from_step = 1;
  int from_block = 0;
};

/// How far a call goes. All but Whole return no latent.
enum class Extent : uint8_t {
  Whole,
  Setup,   ///< allocates, and records the ops
  Text,    ///< only fills the text cache
  WarmUp,  ///< runs every step, but reads nothing back
};

enum class Profile : uint8_t { Off, Phases, Fine };

struct DenoiseOptions {
  std::optional<int> steps;  ///< by default those of the model, as is the guidance
  uint64_t seed = 0;
  std::vector<float> noise;  ///< [latent_channels, rows, cols], in place of the seed
  std::vector<float> times;  ///< falling, one more than there are steps, in place of `steps`
  /// For the base model: v = v_empty + guidance · (v - v_empty). Unless it is 1, `empty` is needed.
  std::optional<float> guidance;
  Text empty;  ///< the empty prompt, or a negative one

  /// The next three change the picture; docs/images.md has their formulas.
  int reuse_period = 1;
  float reuse_beta = 0.0F;  ///< 0 repeats a prediction, and more extrapolates it (AB2)
  std::optional<LateBlocks> skip;
  std::optional<LateBlocks> tail_delta;

  std::optional<int> double_blocks;  ///< runs only this many
  std::optional<int> single_blocks;
  Extent extent = Extent::Whole;
  Profile profile = Profile::Off;
  /// Called before the first step and after each, which then waits for the device. Throwing
  /// cancels.
  std::function<void(int done, int steps)> progress;

  /// Pictures that the model sees beside the one that it makes.
  std::vector<Latent> references;
  /// A latent on the same grid. It is mixed with the noise, and only the last steps run: the share
  /// `strength` of them, rounded up.
  std::vector<float> start;
  float strength = 1;
};

struct Statistics {
  int64_t finite = 0;
  int64_t non_finite = 0;
  double min = 0;  ///< these four are of the finite values
  double max = 0;
  double mean = 0;
  double deviation = 0;
};

/// Times are in milliseconds.
struct DenoiseReport {
  double load = 0;
  double setup = 0;
  double text = 0;
  double total_steps = 0;
  double median_step = 0;  ///< of the evaluated steps; their mean unless each was waited for
  double read_back = 0;
  std::vector<std::pair<std::string, double>> phases;  ///< summed over the steps, with a Profile

  TextSource text_source = TextSource::Computed;
  int reused_steps = 0;
  int skipped_blocks = 0;
  int replaced_blocks = 0;  ///< by the tail's delta
  Statistics latent;
};

struct Denoised {
  std::vector<float> latent;  ///< [tokens, latent_channels], and finite
  DenoiseReport report;
};

struct Snapshot {
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<float> values;  ///< the leading ones
  Statistics statistics;      ///< of those
};

struct StopAfter {
  /// input_projection, double_block_I_attn, double_block_I, double_blocks, single_block_I_attn or
  /// single_block_I.
  std::string name;
  int64_t text_values = 4096;
  int64_t image_values = INT64_MAX;
};

struct Stopped {
  Snapshot text;
  Snapshot image;
};

/// Refuses the options that Denoiser::denoise would, or with `stop` Denoiser::inspect, so that the
/// weights need not be loaded first.
PACKDOT_API void check_denoising(const DenoiserConfig& config, LatentGrid grid,
                                 const DenoiseOptions& options,
                                 const std::optional<StopAfter>& stop = {});

/// steps + 1 times from 1 to 0.
PACKDOT_API std::vector<float> denoise_schedule(int64_t image_tokens, int steps);
/// Standard normal values, the same on every device. For a seed below 2³², they are those that
/// PyTorch draws in f32 on the CPU if `count` is a multiple of 16.
PACKDOT_API std::vector<float> seeded_noise(uint64_t seed, int64_t count);

class PACKDOT_API Denoiser {
 public:
  /// Takes what open_image_part gives for the transformer.
  Denoiser(const Checkpoint& checkpoint, const Device& device, const DenoiserOptions& options = {});
  Denoiser(Denoiser&&) noexcept;
  Denoiser& operator=(Denoiser&&) noexcept;
  ~Denoiser();

  const DenoiserConfig& config() const;
  size_t weight_bytes() const;

  /// Throws if the result is not finite.
  Denoised denoise(const Text& text, LatentGrid grid, const DenoiseOptions& options = {});
  /// One evaluation, for a sampler of your own. `latent` and the result are [tokens, channels].
  std::vector<float> predict(const Text& text, LatentGrid grid, std::span<const float> latent,
                             float time, std::span<const Latent> references = {});
  /// Ends inside the first step.
  Stopped inspect(const Text& text, LatentGrid grid, const StopAfter& stop,
                  const DenoiseOptions& options = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace packdot
