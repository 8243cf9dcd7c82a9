#include <algorithm>
#include <cmath>
#include <cstdio>
#include <optional>

#include "commands.h"
#include "options.h"
#include "packdot/evaluate.h"
#include "packdot/tokenizer.h"
#include "support.h"
#include "terminal.h"
#include "text_file.h"

namespace packdot::cli {
namespace {

struct Figure {
  std::string_view name;
  double value;
};

void print(const std::vector<Figure>& figures, bool json) {
  std::string members;
  for (const auto& [name, value] : figures) {
    if (json) {
      members += fmt::format("{}\"{}\": {}", members.empty() ? "" : ", ", name,
                             std::isfinite(value) ? fmt::format("{}", value) : "null");
    } else {
      fmt::print("{:<30}{:.8g}\n", name, value);
    }
  }
  if (json) fmt::print("{{{}}}\n", members);
}

void show_chunk(const Evaluation& so_far) {
  std::fputs(fmt::format("chunk {} of {}: perplexity {:.4f}\n", so_far.chunks, so_far.total_chunks,
                         so_far.perplexity)
                 .c_str(),
             stderr);
}

}  // namespace

void eval_command(Arguments& arguments) {
  ModelArguments source(arguments, ModelUse::Text);
  std::string file;
  int context = 512;
  EvaluationOptions options;
  std::string reference_name;
  std::string reference_device;
  bool json = false;
  arguments.add("-f,--file", &file, "The text to score; - is standard input").required();
  arguments.add("-c,--context", &context, "Tokens in a chunk, whose second half is scored")
      .range(2);
  arguments.add("--chunks", &options.chunks, "Most chunks to score (default: all)").range(0);
  const Option& reference_option =
      arguments.add("--reference", &reference_name,
                    "A model to compare with, as it is stored and with an f16 cache");
  arguments.add("--reference-device", &reference_device, "Its device (default: the same)")
      .needs(reference_option);
  arguments.add("--json", &json, "Print one JSON object");
  arguments.parse();
  const bool compare = arguments.given(&reference_name);

  const Device device = source.device.open();
  const std::string text = read_text_file(file, kMostCorpusBytes);
  const Checkpoint checkpoint = source.open();
  const Tokenizer tokenizer = tokenizer_of(checkpoint);
  const std::vector<Token> tokens = tokenizer.encode(text, {.start = true});
  check(tokens.size() >= 2, "{} has too little text to score", file);
  const ModelOptions sizes = {.context = static_cast<int>(std::min<size_t>(context, tokens.size())),
                              .draft = {DraftSource::None}};

  std::optional<LanguageModel> reference;
  if (compare) {
    const Device other = reference_device.empty() ? device : source.device.open(reference_device);
    const Checkpoint stored =
        open_model(reference_name, {.use = ModelUse::Text,
                                    .tokenizer = source.tokenizer,
                                    .progress = show_progress("downloading")});
    check(Tokenizer(stored.metadata).encode(text, {.start = true}) == tokens,
          "the reference splits the text into other tokens, so the two cannot be compared");
    options.reference = &reference.emplace(stored, other, sizes);
  }
  LanguageModel model = source.load(checkpoint, device, sizes);
  if (sizes.context < context) {
    warn("the text has only {} tokens, which make one short chunk", tokens.size());
  }
  options.start_token = tokenizer.start_token();
  options.threads = source.device.threads;
  const Evaluation result = evaluate(model, tokens, options, show_chunk);

  std::vector<Figure> figures = {
      {"perplexity", result.perplexity},
      {"perplexity_error", result.perplexity_error},
      {"chunks", static_cast<double>(result.chunks)},
      {"scored_tokens", static_cast<double>(result.scored_tokens)},
      {"kv_bytes_per_token", static_cast<double>(model.kv_bytes_per_token())}};
  if (compare) {
    figures.insert(figures.end(), {{"reference_perplexity", result.reference_perplexity},
                                   {"reference_kv_bytes_per_token",
                                    static_cast<double>(reference->kv_bytes_per_token())},
                                   {"kl_divergence", result.kl_divergence},
                                   {"top1_agreement", result.top1_agreement}});
  }
  print(figures, json);
}

}  // namespace packdot::cli
