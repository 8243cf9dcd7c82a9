#include "options.h"

#include "packdot/kv_policy.h"
#include "support.h"
#include "terminal.h"

namespace packdot::cli {
namespace {

constexpr int kShortlistPages = 16;

}  // namespace

void add_model(Arguments& arguments, std::string& name) {
  arguments.add("MODEL", &name,
                "A GGUF file, a Hugging Face folder, or a hub name: OWNER/NAME[:TYPE]");
}

void add_threads(Arguments& arguments, int& threads) {
  arguments.add("-t,--threads", &threads, "CPU threads (default: every core)").range(0, 1024);
}

void add_tokenizer(Arguments& arguments, std::string& name) {
  arguments.add("--tokenizer", &name,
                "A tokenizer.json, or a model that has one, in place of MODEL's");
}

void add_quantize_flags(Arguments& arguments, QuantizeOptions& options) {
  arguments.add("--pure", &options.pure,
                "Give one format to every matrix, the embedding and the output head too");
  arguments.add("--force", &options.force, "Quantise even where that is likely to ruin the model");
}

Tokenizer tokenizer_of(const Checkpoint& checkpoint) {
  Tokenizer tokenizer(checkpoint.metadata);
  check_vocabulary(tokenizer, model_spec(checkpoint));
  return tokenizer;
}

DeviceArguments::DeviceArguments(Arguments& arguments) {
  arguments.add("--device", &name,
                "auto, cpu, cuda, webgpu, a name from `packdot devices`, or several joined by +");
  arguments
      .add("--gpu-memory", &gpu_memory,
           "The most MiB to take of a GPU; the rest of a language model runs on the CPU")
      .range(1, 1 << 30);
  add_threads(arguments, threads);
}

Device DeviceArguments::open() const {
  return Device::open(name, {threads, static_cast<uint64_t>(gpu_memory) << 20});
}

Device DeviceArguments::open(const std::string& other) const {
  return Device::open(other, {.threads = threads});
}

CacheArguments::CacheArguments(Arguments& arguments) {
  arguments.add("--kv", &preset,
                "The KV cache: f16, compact, affine8, affine4, affine3, affine2, lut4, turbo3, "
                "or a policy's .json file");
  arguments.add("--kv-keys", &keys, "Another format for its keys, such as sketch or project:svd");
  arguments.add("--kv-values", &values, "Another format for its values");
  arguments.add("--kv-window", &window, "Recent tokens to read as f16 (default: the preset's)")
      .range(0);
  arguments.add("--kv-sink", &sink, "First tokens to keep as f16 (default: the preset's)").range(0);
}

KvOptions CacheArguments::options() const {
  KvOptions options = open_kv_options(preset);
  if (!options.layers.empty() && !(keys.empty() && values.empty()))
    throw UsageError("--kv-keys and --kv-values do not go with a policy, which has the formats");
  if (!keys.empty()) options.keys = parse_page_format(keys);
  if (!values.empty()) options.values = parse_page_format(values);
  check(holds_values(options.values), "--kv-values cannot be {}, which holds only keys", values);
  if (window >= 0) options.window = window;
  if (sink >= 0) options.sink = sink;
  return options;
}

DraftArguments::DraftArguments(Arguments& arguments) {
  arguments.add("--draft", &name,
                "Speculative decoding: auto, none, ngram, mtp, or a smaller MODEL");
  arguments.add("--draft-tokens", &tokens, "Drafts in each pass (default: as many as pay)")
      .range(0, DraftOptions::kMostTokens);
}

DraftOptions DraftArguments::open() const {
  DraftOptions options = open_draft(name, {.progress = show_progress("downloading")});
  options.tokens = tokens;
  return options;
}

LoraArguments::LoraArguments(Arguments& arguments, std::string_view help) {
  arguments.add_repeatable("--lora", &paths, help);
  arguments.add("--lora-scale", &scales, "A factor for each of those, as in 1,0.5");
}

std::vector<Lora> LoraArguments::loras() const {
  if (!scales.empty() && scales.size() != paths.size()) {
    throw UsageError(fmt::format("--lora-scale needs a factor for each --lora, so {}, not {}",
                                 paths.size(), scales.size()));
  }
  std::vector<Lora> all(paths.size());
  for (size_t i = 0; i < paths.size(); ++i) all[i] = {paths[i], scales.empty() ? 1 : scales[i]};
  return all;
}

ModelArguments::ModelArguments(Arguments& arguments, ModelUse use, std::string_view lora_help)
    : arguments(arguments),
      use(use),
      device(arguments),
      cache(arguments),
      lora(arguments, lora_help) {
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
  arguments.add("--fp4-index", &fp4_index, "Keep a model's own index (MiniMax-M3) in FP4, not f16");
  arguments
      .add("--snapshot-memory", &snapshot_memory,
           "MiB for the states that recurrent layers can go back to")
      .range(0);
  add_model(arguments, name);
  arguments.add("--type", &type, "Quantise while loading: q4_k_m, q8_0, q4_zp, w8a8, ...");
  add_quantize_flags(arguments, quantize);
  if (use >= ModelUse::Text) add_tokenizer(arguments, tokenizer);
}

Checkpoint ModelArguments::open_with(std::vector<Lora> loras) {
  // A mistyped format is refused before a long download.
  cache.options();
  if (sparse > 0 && (use_shortlist || shortlist.pages > 0)) {
    throw UsageError("--sparse and --shortlist are alternatives: choose one");
  }
  if (!use_shortlist && shortlist.pages == 0) {
    arguments.warn_of({&shortlist.sink, &shortlist.recent}, "without --shortlist");
    shortlist = {};
  }
  if (type.empty()) arguments.warn_of({&quantize.pure, &quantize.force}, "without --type");
  quantize.threads = device.threads;
  return open_model(
      name, {use, type, quantize, tokenizer, show_progress("downloading"), std::move(loras)});
}

KvOptions ModelArguments::kv_options() const {
  KvOptions kv = cache.options();
  for (const int layer : exact_layers) kv.layers.push_back({layer});
  kv.shortlist = shortlist;
  if (use_shortlist && shortlist.pages == 0) kv.shortlist.pages = kShortlistPages;
  kv.sparse = sparse;
  kv.fp4_index = fp4_index;
  return kv;
}

LanguageModel ModelArguments::load(const Checkpoint& checkpoint, const Device& on,
                                   ModelOptions options) const {
  options.kv = kv_options();
  options.snapshot_memory = snapshot_memory;
  return {checkpoint, on, options};
}

}  // namespace packdot::cli
