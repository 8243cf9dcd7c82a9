// What `run`, `chat` and `tokenize` share.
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

  ChatTemplate open(const Metadata& metadata, const Tokenizer& tokenizer) const;
  ChatOptions options() const;

  std::string file;
  bool no_think = false;
};

/// The model, the template, the system message, the limits and the sampling settings.
struct AnswerArguments {
  explicit AnswerArguments(Arguments& arguments);

  /// In place of Arguments::parse.
  void parse(Arguments& arguments);

  ModelArguments model;
  TemplateArguments chat;
  std::string system;
  int context = 0;
  AnswerChoices choices;
  std::vector<std::string> stop;
  std::vector<ChatMessage> opening;  ///< the system message, if there is one
};

/// A loaded model that streams its answers to stdout.
class Answerer {
 public:
  Answerer(const AnswerArguments& arguments, const Checkpoint& checkpoint, Tokenizer tokenizer);

  /// Of `options`, it takes `continues` and `cancelled`.
  Generation answer(std::span<const Token> prompt, GenerationOptions options);
  /// Writes the timings, the device and the stop reason to stderr.
  void summarise(const Generation& generation) const;

  std::string device() const { return device_.info().name; }
  int context() const { return model_.context(); }
  std::optional<int64_t> max_tokens() const { return options_.generation.max_tokens; }

 private:
  AnswerOptions options_;
  Sampler sampler_;
  Tokenizer tokenizer_;
  Device device_;
  LanguageModel model_;
  Sequence sequence_;
};

/// Writes and flushes stdout. A terminal is not sent control characters, except tab and newline.
void write_text(std::string_view text);

}  // namespace packdot::cli
