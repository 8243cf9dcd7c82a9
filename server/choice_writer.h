#pragma once

#include "settings.h"

namespace packdot::server {

/// What OpenAI's completions and chat completions share: a list of choices, and the usage.
class ChoiceWriter : public Writer {
 public:
  Value whole(std::span<const Response> all) final;
  std::string part(size_t index, const Response& next, const Response& so_far) final;
  std::string end(std::span<const Response> all) final;

 protected:
  struct Names {
    std::string_view id;  ///< its prefix
    std::string_view object;
    std::string_view chunk;
  };

  ChoiceWriter(const Names& names, const Json& body, const Service& service,
               std::span<const Request> requests);

  /// Without the index and the reason. Null if a part has nothing to say.
  virtual Value choice(size_t index, const Response& next, const Response& so_far,
                       bool streams) = 0;

  /// Of a token, as OpenAI spells it where that may be part of a character.
  std::string spelling(Token token) const;
  const Tokenizer& tokenizer() const { return tokenizer_; }

 private:
  Value envelope(std::string_view object, Value choices) const;
  Value usage(std::span<const Response> all) const;

  Names names_;
  Tokenizer tokenizer_;
  std::string id_;
  std::string model_;
  int64_t created_ = seconds_now();
  size_t choices_;  ///< of each prompt, which counts once
  int64_t prompt_tokens_ = 0;
  bool streams_usage_;
};

}  // namespace packdot::server
