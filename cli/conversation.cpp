#include "conversation.h"

#include <unistd.h>

#include <cstdio>
#include <utility>

#include "packdot/files.h"
#include "packdot/utf8.h"
#include "support.h"
#include "terminal.h"
#include "text_file.h"

namespace packdot::cli {
namespace {

/// Empty if nothing was timed.
std::string speed(int64_t tokens, double seconds) {
  return tokens > 0 ? fmt::format(", {:.1f} tokens/s", static_cast<double>(tokens) / seconds) : "";
}

/// Writes an answer as it grows. Reasoning that has been parsed out of it gets Qwen's marks.
class AnswerWriter {
 public:
  void catch_up(const Generation& answer) {
    if (answer.reasoning.size() > reasoning_) {
      if (!std::exchange(open_, true)) write_text("<think>\n");
      write_text(std::string_view(answer.reasoning)
                     .substr(std::exchange(reasoning_, answer.reasoning.size())));
    }
    if (answer.text.size() > text_) {
      if (std::exchange(open_, false)) write_text("\n</think>\n\n");
      write_text(std::string_view(answer.text).substr(std::exchange(text_, answer.text.size())));
    }
  }
  void finish() const { write_text(open_ ? "\n</think>\n" : "\n"); }

 private:
  size_t reasoning_ = 0;  ///< the bytes written
  size_t text_ = 0;
  bool open_ = false;
};

}  // namespace

TemplateArguments::TemplateArguments(Arguments& arguments) {
  arguments.add("--chat-template", &file, "A Jinja file to use in place of the model's template");
  arguments.add("--no-think", &no_think, "Ask a reasoning model to answer directly");
}

ChatTemplate TemplateArguments::open(const Metadata& metadata, const Tokenizer& tokenizer) const {
  if (file.empty()) {
    check(has_chat_template(metadata),
          "the model has no chat template: give one with --chat-template, or use `run --raw`");
    return {metadata, tokenizer};
  }
  return {metadata, tokenizer, source()};
}

std::string TemplateArguments::source() const {
  std::string text = read_text_file(file);
  check_download(text, file);
  return text;
}

ChatOptions TemplateArguments::options() const {
  if (no_think) return {.enable_thinking = false};
  ChatOptions options = {.variables = constrained ? R"({"enable_thinking": false})" : ""};
  if (!effort.empty()) set_reasoning_effort(options, effort);
  return options;
}

ChatPrompt TemplateArguments::prompt(const ChatTemplate& chat,
                                     std::span<const ChatMessage> messages) const {
  ChatPrompt prompt = {chat.encode(messages, options())};
  const AnswerFormat format = chat.prepare(messages, options()).format;
  if (format.syntax == ToolSyntax::Harmony || format.syntax == ToolSyntax::Gemma ||
      format.syntax == ToolSyntax::MiniMax)
    prompt.format = format;
  return prompt;
}

AnswerArguments::AnswerArguments(Arguments& arguments)
    : model(arguments, ModelUse::Text), chat(arguments), draft(arguments) {
  const SamplingOptions own;
  const auto add = [&](std::string_view names, Option::Target target, std::string_view help,
                       auto value) -> Option& {
    return arguments.add(names, target,
                         fmt::format("{} (default: the model's, or {})", help, value));
  };
  arguments.add("--system", &system, "The system message (default: the template's)");
  arguments.add("--reasoning-effort", &chat.effort,
                "Ask for reasoning: minimal, low, medium, high, xhigh or max; or none");
  add("-n,--max-tokens", &choices.max_tokens, "The most tokens in an answer; -1: no limit", -1)
      .range(-1);
  arguments.add("-c,--context", &context, "Context in tokens (default: as trained, up to 8192)")
      .range(0);
  add("--temp", &choices.temperature, "Temperature; 0: always the likeliest token", own.temperature)
      .range(0);
  add("--top-k", &choices.top_k, "Keep this many tokens; 0: all", own.top_k).range(0);
  add("--top-p", &choices.top_p, "Keep the tokens that make up this probability", own.top_p)
      .range(0, 1);
  add("--min-p", &choices.min_p, "Drop tokens below this share of the likeliest", own.min_p)
      .range(0, 1);
  add("--repetition-penalty,--repeat-penalty", &choices.repetition_penalty,
      "Above 1, tokens that have occurred are less likely", own.repetition_penalty)
      .range(0);
  add("--presence-penalty", &choices.presence_penalty,
      "Is taken from the logits of the answer's tokens", own.presence_penalty);
  add("--frequency-penalty", &choices.frequency_penalty, "The same, for each time that they occur",
      own.frequency_penalty);
  add("--penalty-window", &choices.penalty_window, "Latest tokens that penalties see; -1: all",
      own.penalty_window)
      .range(-1);
  arguments.add_repeatable("--stop", &stop, "End an answer before this text; may be given again");
  const Option& any = arguments.add("--json", &json, "Answer with a JSON object");
  const Option& schema =
      arguments.add("--json-schema", &schema_file, "Keep to the JSON schema in this file")
          .excludes(any);
  const Option& pattern = arguments.add("--regex", &regex, "Keep to this regular expression")
                              .excludes(any)
                              .excludes(schema);
  arguments.add("--grammar", &grammar_file, "Keep to the GBNF grammar in this file")
      .excludes(any)
      .excludes(schema)
      .excludes(pattern);
  arguments.add("--ignore-model-sampling", &choices.ignore_model,
                "Leave out the sampling settings of the model's makers");
  arguments.add("--seed", &choices.seed, "Makes sampling repeatable (default: random)");
}

void AnswerArguments::parse(Arguments& arguments) {
  arguments.parse();
  if (choices.max_tokens == -1) choices.max_tokens = INT64_MAX;
  for (const std::string& text : stop) check_utf8(text, "--stop");
  if (!stop.empty()) choices.stop = stop;
  if (json) grammar = {Grammar::Kind::JsonObject};
  if (arguments.given(&schema_file))
    grammar = {Grammar::Kind::JsonSchema, read_text_file(schema_file)};
  if (arguments.given(&regex)) grammar = {Grammar::Kind::Regex, regex};
  if (arguments.given(&grammar_file)) grammar = {Grammar::Kind::Ebnf, read_text_file(grammar_file)};
  chat.constrained = static_cast<bool>(grammar);
  if (!chat.effort.empty() && (chat.no_think || chat.constrained))
    throw UsageError("--reasoning-effort cannot go with --no-think, or with a grammar of any kind");
  chat.options();  // a bad effort is refused before the model loads
  check_utf8(system, "--system");
  if (arguments.given(&system)) opening.push_back({"system", system});
}

Answerer::Answerer(const AnswerArguments& arguments, const Checkpoint& checkpoint,
                   Tokenizer tokenizer)
    : options_(answer_options(checkpoint.metadata, arguments.choices)),
      constraint_(GrammarCompiler(tokenizer).compile(arguments.grammar)),
      sampler_(options_.sampling),
      tokenizer_(std::move(tokenizer)),
      model_(arguments.model.load(checkpoint, arguments.model.device.open(),
                                  {.context = arguments.context, .draft = arguments.draft.open()})),
      sequence_(model_.new_sequence()) {}

Generation Answerer::answer(std::span<const Token> prompt, GenerationOptions options) {
  options.max_tokens = options_.generation.max_tokens;
  options.stop = options_.generation.stop;
  options.constraint = constraint_;
  Generator generator(model_, sequence_, tokenizer_, sampler_, prompt, options);
  AnswerWriter writer;
  for (bool more = true; more;) {
    more = generator.step();
    writer.catch_up(generator.result());
  }
  writer.finish();
  return generator.result();
}

void Answerer::summarise(const Generation& generation) const {
  std::string line = fmt::format("prompt: {} tokens", generation.prefill_tokens);
  if (generation.reused_tokens > 0)
    line += fmt::format(" after {} cached", generation.reused_tokens);
  line += fmt::format(
      "{}; answer: {} tokens{}; ", speed(generation.prefill_tokens, generation.prefill_seconds),
      generation.tokens.size(), speed(generation.decode_steps, generation.decode_seconds));
  if (generation.drafted_tokens > 0) {
    line += fmt::format("drafts: {} of {} accepted; ", generation.accepted_tokens,
                        generation.drafted_tokens);
  }
  if (!sampler_.is_greedy()) line += fmt::format("seed: {}; ", options_.sampling.seed);
  line += fmt::format("device: {}; stopped: {}", device(), stop_reason_name(generation.reason));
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
