#include "conversation.h"

#include <unistd.h>

#include <cstdio>
#include <random>

#include "core/check.h"
#include "io/input_file.h"
#include "io/tokenizer_keys.h"
#include "terminal.h"
#include "text_file.h"

namespace packdot::cli {
namespace {

/// Empty if nothing was timed.
std::string speed(int64_t tokens, double seconds) {
  return tokens > 0 ? fmt::format(", {:.1f} tokens/s", static_cast<double>(tokens) / seconds) : "";
}

}  // namespace

TemplateArguments::TemplateArguments(Arguments& arguments) {
  arguments.add("--chat-template", &file, "A Jinja file to use in place of the model's template");
  arguments.add("--no-think", &no_think, "Ask a reasoning model to answer directly");
}

ChatTemplate TemplateArguments::open(const Metadata& metadata, const Tokenizer& tokenizer) const {
  if (file.empty()) {
    check(metadata.find(tokenizer_keys::kChatTemplate) != nullptr,
          "the model has no chat template: give one with --chat-template, or use `run --raw`");
    return {metadata, tokenizer};
  }
  Metadata changed = metadata;
  const std::string source = read_text_file(file);
  check_download(source, file);
  changed.set(tokenizer_keys::kChatTemplate, source);
  return {changed, tokenizer};
}

ChatOptions TemplateArguments::options() const {
  return {.enable_thinking = no_think ? std::optional(false) : std::nullopt};
}

AnswerArguments::AnswerArguments(Arguments& arguments) : model(arguments), chat(arguments) {
  arguments.add("--system", &system, "The system message (default: the template's)");
  arguments.add("-n,--max-tokens", &max_tokens, "The most tokens in an answer; -1: no limit")
      .range(-1);
  arguments.add("-c,--context", &context, "Context in tokens (default: as trained, up to 8192)")
      .range(0);
  arguments.add("--temp", &sampling.temperature, "Temperature; 0: always the likeliest token")
      .range(0);
  arguments.add("--top-k", &sampling.top_k, "Keep this many tokens; 0: all").range(0);
  arguments.add("--top-p", &sampling.top_p, "Keep the tokens that make up this probability")
      .range(0, 1);
  arguments.add("--min-p", &sampling.min_p, "Drop tokens below this share of the likeliest")
      .range(0, 1);
  arguments.add("--seed", &sampling.seed, "Makes sampling repeatable (default: random)");
}

void AnswerArguments::parse(Arguments& arguments) {
  arguments.parse();
  if (!arguments.given(&sampling.seed)) sampling.seed = std::random_device()();
  if (arguments.given(&system)) opening.push_back({"system", system});
}

Answerer::Answerer(const AnswerArguments& arguments, const Checkpoint& checkpoint,
                   Tokenizer tokenizer)
    : arguments_(arguments),
      sampler_(arguments.sampling),
      tokenizer_(std::move(tokenizer)),
      model_(arguments.model.load(checkpoint, arguments.model.device.open(),
                                  {.context = arguments.context})),
      sequence_(model_.new_sequence()) {
  warn_of_long_context(model_);
}

Generation Answerer::answer(std::span<const Token> prompt, GenerationOptions options) {
  if (arguments_.max_tokens >= 0) options.max_tokens = arguments_.max_tokens;
  options.on_text = write_text;
  Generation generation = generate(model_, sequence_, tokenizer_, sampler_, prompt, options);
  write_text("\n");
  return generation;
}

void Answerer::summarise(const Generation& generation) const {
  std::string line = fmt::format("prompt: {} tokens", generation.prefill_tokens);
  if (generation.reused_tokens > 0)
    line += fmt::format(" after {} cached", generation.reused_tokens);
  line += fmt::format(
      "{}; answer: {} tokens{}; ", speed(generation.prefill_tokens, generation.prefill_seconds),
      generation.tokens.size(), speed(generation.decode_steps, generation.decode_seconds));
  if (!sampler_.is_greedy()) line += fmt::format("seed: {}; ", arguments_.sampling.seed);
  line += fmt::format("stopped: {}", stop_reason_name(generation.reason));
  if (generation.reason == StopReason::ContextFull) {
    line += fmt::format(" ({} tokens; see -c)", model_.context());
  }
  std::fputs((line + '\n').c_str(), stderr);
}

void write_text(std::string_view text) {
  static const bool kTerminal = isatty(STDOUT_FILENO) != 0;
  std::string shown;
  while (kTerminal && !text.empty()) {
    const std::string_view plain = text.substr(0, text.find_first_of("\t\n"));
    const std::string_view space = text.substr(plain.size(), 1);
    shown.append(printable(plain)).append(space);
    text.remove_prefix(plain.size() + space.size());
  }
  shown += text;
  std::fwrite(shown.data(), 1, shown.size(), stdout);
  check(std::fflush(stdout) == 0, "cannot write to standard output");
}

}  // namespace packdot::cli
