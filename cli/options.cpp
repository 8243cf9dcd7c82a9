#include "options.h"

#include <algorithm>
#include <filesystem>

#include "core/check.h"
#include "core/parallel.h"
#include "io/flux/parts.h"
#include "io/gguf_split.h"
#include "io/input_file.h"
#include "io/output_file.h"
#include "io/recipe.h"
#include "models/decoder_settings.h"
#include "packdot/hub.h"
#include "packdot/quantize.h"
#include "terminal.h"
#include "text_file.h"

namespace packdot::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kShortlistPages = 16;

/// Whether `file` is the model at `model`, one of its parts, or a file that its folder needs.
bool belongs_to(const fs::path& file, const fs::path& model) {
  std::error_code missing;
  const auto is = [&](const fs::path& other) { return fs::equivalent(file, other, missing); };
  if (const auto split = SplitName::parse(model.string())) {
    for (int64_t i = 0; i < split->count; ++i) {
      if (is(split->part(i))) return true;
    }
  }
  for (const fs::path& entry : fs::directory_iterator(model, missing)) {
    const fs::path ending = entry.extension();
    const bool result = ending == ".gguf" || ending == ".png" || ending == ".npy";
    if (!result && is(entry)) return true;
    if (flux::is_pipeline(model) && fs::is_directory(entry, missing) && belongs_to(file, entry))
      return true;
  }
  return is(model);
}

void warn_of_requantising(const Checkpoint& source, const Checkpoint& converted) {
  for (const CheckpointTensor& tensor : converted.tensors) {
    const CheckpointTensor* stored = source.find(tensor.name);
    if (stored == nullptr) continue;
    const std::string& from = stored->type;
    const std::string& to = tensor.type;
    const auto quantised = [](std::string_view type) {
      const auto formats = all_formats();
      return !is_float_type(type) &&
             std::ranges::find(formats, type, &FormatInfo::name) != formats.end();
    };
    if (from != to && quantised(from) && quantised(to)) {
      report(fmt::format("warning: requantising {} to {} loses more than starting from floats",
                         from, to));
      return;
    }
  }
}

}  // namespace

void add_model(Arguments& arguments, std::string& name) {
  arguments.add("MODEL", &name,
                "A GGUF file, a Hugging Face folder, or a hub name: OWNER/NAME[:TYPE]");
}

void add_threads(Arguments& arguments, int& threads) {
  arguments.add("-t,--threads", &threads, "CPU threads (default: every core)").range(0, 1024);
}

Checkpoint open_path(const fs::path& path) {
  if (flux::names_transformer(path)) return open_image_part(path, ImagePart::Transformer);
  return Checkpoint::open(path);
}

Checkpoint open_checkpoint(const std::string& name) {
  return open_path(locate_model(name, show_progress("downloading")));
}

Checkpoint open_checkpoint(const std::string& name, const std::string& type, int threads) {
  // A mistyped type is refused before a long download.
  static_cast<void>(Recipe(type));
  const Checkpoint source = open_checkpoint(name);
  const QuantizeOptions options = {.threads = threads};
  Checkpoint converted = flux::is_transformer(source) ? quantize_transformer(source, type, options)
                                                      : quantize(source, type, options);
  warn_of_requantising(source, converted);
  return converted;
}

void check_output(const std::string& output, const std::string& model) {
  check(!belongs_to(output, model), "will not overwrite {}, which is the input", output);
  const OutputFile trial(output);
}

Tokenizer tokenizer_of(const Checkpoint& checkpoint) {
  Tokenizer tokenizer(checkpoint.metadata);
  check_vocabulary(tokenizer, DecoderSettings(checkpoint));
  return tokenizer;
}

void warn_of_long_context(const LanguageModel& model) {
  if (model.context() <= model.config().trained_context) return;
  report(fmt::format("warning: the model was trained for {} tokens, and degrades beyond them",
                     model.config().trained_context));
}

TextArguments::TextArguments(Arguments& arguments, std::string_view noun) : noun(noun) {
  arguments.add("-p,--prompt", &text, fmt::format("The {}", noun));
  arguments.add("-f,--file", &file,
                fmt::format("A file that holds the {}; -: standard input", noun));
}

std::string TextArguments::read(const Arguments& arguments, size_t most_bytes) {
  if (arguments.given(&text) == arguments.given(&file)) {
    throw UsageError(fmt::format("give the {} with either -p or -f", noun));
  }
  return arguments.given(&file) ? read_text_file(file, most_bytes) : text;
}

DeviceArguments::DeviceArguments(Arguments& arguments) {
  arguments.add("--device", &name, "auto, cpu, cuda, webgpu, or a name from `packdot devices`");
  add_threads(arguments, threads);
}

Device DeviceArguments::open(const std::string& other) const {
  // Threads that wait for each other after every op crawl when they have to share cores.
  if (threads > core_count()) {
    report(
        fmt::format("warning: using {} threads, one for each core, not {}", core_count(), threads));
  }
  return Device::open(other, {.threads = std::min(threads, core_count())});
}

CacheArguments::CacheArguments(Arguments& arguments) {
  arguments.add("--kv", &preset,
                "The KV cache: f16, compact, affine8, affine4, affine3, affine2, lut4 or turbo3");
  arguments.add("--kv-keys", &keys, "Another format for its keys, such as sketch or project:svd");
  arguments.add("--kv-values", &values, "Another format for its values");
  arguments.add("--kv-window", &window, "Recent tokens to read as f16 (default: the preset's)")
      .range(0);
  arguments.add("--kv-sink", &sink, "First tokens to keep as f16 (default: the preset's)").range(0);
}

KvOptions CacheArguments::options() const {
  KvOptions options = kv_preset(preset);
  if (!keys.empty()) options.keys = parse_page_format(keys);
  if (!values.empty()) options.values = parse_page_format(values);
  check(holds_values(options.values), "--kv-values cannot be {}, which holds only keys", values);
  if (window >= 0) options.window = window;
  if (sink >= 0) options.sink = sink;
  return options;
}

ModelArguments::ModelArguments(Arguments& arguments) : device(arguments), cache(arguments) {
  arguments.add("--kv-exact-layers", &exact_layers, "Layers that stay f16, separated by commas")
      .range(0);
  arguments.add("--shortlist", &use_shortlist, "Attend only to the pages likeliest to matter");
  arguments
      .add("--shortlist-pages", &shortlist.pages,
           fmt::format("How many of those to choose (default: {}); implies --shortlist",
                       kShortlistPages))
      .range(1);
  arguments.add("--shortlist-sink", &shortlist.sink, "First tokens that a shortlist always has")
      .range(0);
  arguments.add("--shortlist-recent", &shortlist.recent, "Latest tokens that it always has")
      .range(0);
  arguments
      .add("--sparse", &sparse,
           "Attend only to the first block of 128 tokens, to a token's own, and to this many more "
           "that "
           "an FP4 index picks")
      .range(0);
  add_model(arguments, name);
  arguments.add("--type", &type, "Quantise while loading: q4_k_m, q8_0, q4_zp, w8a8, ...");
}

Checkpoint ModelArguments::open() const {
  // A mistyped format is refused before a long download.
  cache.options();
  if (sparse > 0 && (use_shortlist || shortlist.pages > 0)) {
    throw UsageError("--sparse and --shortlist are alternatives: choose one");
  }
  const bool adjusted =
      shortlist.sink != Shortlist().sink || shortlist.recent != Shortlist().recent;
  if (adjusted && !use_shortlist && shortlist.pages == 0) {
    report("warning: --shortlist-sink and --shortlist-recent do nothing without --shortlist");
  }
  return type.empty() ? open_checkpoint(name) : open_checkpoint(name, type, device.threads);
}

LanguageModel ModelArguments::load(const Checkpoint& checkpoint, const Device& on,
                                   ModelOptions options) const {
  options.kv = cache.options();
  for (const int layer : exact_layers) options.kv.layers.push_back({layer});
  options.kv.shortlist = shortlist;
  if (use_shortlist && shortlist.pages == 0) options.kv.shortlist.pages = kShortlistPages;
  options.kv.sparse = sparse;
  LanguageModel model(checkpoint, on, options);
  for (const std::string& kernel : model.attention_kernels()) {
    if (kernel.find("slowly") != std::string::npos) report("warning: " + kernel);
  }
  return model;
}

}  // namespace packdot::cli
