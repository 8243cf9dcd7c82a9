// What `run`, `chat`, `serve` and `tokenize` share.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "options.h"
#include "packdot/chat.h"
#include "packdot/generate.h"

namespace packdot::cli {

/// --chat-template and --no-think.
struct TemplateArguments {
  explicit TemplateArguments(Arguments& arguments);
  TemplateArguments(const TemplateArguments&) = delete;
  TemplateArguments& operator=(const TemplateArguments&) = delete;

  /// Of `file`.
  std::string source() const;
  ChatTemplate open(const Metadata& metadata, const Tokenizer& tokenizer) const;
  ChatOptions options() const;
  /// With a format only where the marks around reasoning would be hard to read as they are.
  ChatPrompt prompt(const ChatTemplate& chat, std::span<const ChatMessage> messages) const;

  std::string file;
  bool no_think = false;
  std::string effort;  ///< AnswerArguments has its option
  /// All that is printed keeps to a grammar, which leaves no place for reasoning.
  bool constrained = false;
};

/// The model, the template, the system message, the limits and the sampling settings.
struct AnswerArguments {
  explicit AnswerArguments(Arguments& arguments);

  /// In place of Arguments::parse.
  void parse(Arguments& arguments);

  ModelArguments model;
  TemplateArguments chat;
  DraftArguments draft;
  std::string system;
  int context = 0;
  AnswerChoices choices;
  std::vector<std::string> stop;
  bool json = false;
  std::string schema_file;
  std::string regex;
  std::string grammar_file;
  Grammar grammar;                   ///< what those four ask for
  std::vector<ChatMessage> opening;  ///< the system message, if there is one
};

/// A loaded model that streams its answers to stdout.
class Answerer {
 public:
  Answerer(const AnswerArguments& arguments, const Checkpoint& checkpoint, Tokenizer tokenizer);

  /// Of `options`, it takes `continues`, `cancelled` and `format`.
  Generation answer(std::span<const Token> prompt, GenerationOptions options);
  /// Writes the timings, the device and the stop reason to stderr.
  void summarise(const Generation& generation) const;

  std::string device() const { return model_.device().info().name; }
  int context() const { return model_.context(); }
  std::optional<int64_t> max_tokens() const { return options_.generation.max_tokens; }

 private:
  AnswerOptions options_;
  std::shared_ptr<const Constraint> constraint_;
  Sampler sampler_;
  Tokenizer tokenizer_;
  LanguageModel model_;
  Sequence sequence_;
};

/// Writes and flushes stdout. A terminal is not sent control characters, except tab and newline.
void write_text(std::string_view text);

}  // namespace packdot::cli
