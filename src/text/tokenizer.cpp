#include "packdot/tokenizer.h"

#include <utility>

#include "core/check.h"
#include "text/encoder.h"
#include "text/unicode.h"

namespace packdot {
namespace {

namespace keys = tokenizer_keys;

/// Keeps offsets within 32 bits even after normalisation has tripled a text.
constexpr size_t kMaxTextBytes = size_t{1} << 29;
constexpr std::string_view kReplacementChar = "\xEF\xBF\xBD";

std::unique_ptr<Encoder> make_encoder(const Metadata& metadata) {
  if (const auto refusal = metadata.text(keys::kRefusal)) fail("{}", *refusal);
  const std::string model = metadata.text(keys::kModel).value_or("none");
  if (model == keys::kByteLevelModel) {
    return byte_level_encoder(metadata);
  }
  if (model == keys::kSentencePieceModel) {
    return sentence_piece_encoder(metadata);
  }
  check(model != "none" && model != "no_vocab",
        "the model has no tokenizer (a GGUF file needs {}, a folder tokenizer.json)", keys::kModel);
  fail("the tokenizer '{}' is not supported (supported: {}, {})", model, keys::kByteLevelModel,
       keys::kSentencePieceModel);
}

}  // namespace

struct Tokenizer::State {
  std::unique_ptr<Encoder> encoder;
  std::optional<Token> start;
};

Tokenizer::Tokenizer(const Metadata& metadata) {
  State state{make_encoder(metadata)};
  if (metadata.boolean(keys::kAddBos).value_or(state.encoder->adds_start())) {
    state.start = state.encoder->vocabulary().named(metadata, keys::kBos);
  }
  state_ = std::make_shared<const State>(std::move(state));
}

int Tokenizer::size() const { return state_->encoder->vocabulary().size(); }

std::optional<Token> Tokenizer::start_token() const { return state_->start; }

std::span<const Token> Tokenizer::end_tokens() const {
  return state_->encoder->vocabulary().end_tokens();
}

std::string_view Tokenizer::bytes(Token token) const {
  check(token >= 0 && token < size(), "token {} is outside the vocabulary of {} tokens", token,
        size());
  return state_->encoder->vocabulary().bytes(token);
}

std::vector<Token> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  check(text.size() <= kMaxTextBytes, "the text has {} bytes; the limit is {}", text.size(),
        kMaxTextBytes);
  const Encoder& encoder = *state_->encoder;
  std::vector<Token> tokens;
  size_t done = 0;
  const auto encode_up_to = [&](size_t end) {
    if (end > done) {
      encoder.encode(text.substr(done, end - done), done == 0, tokens);
    }
  };
  std::span<const TextRange> verbatim = options.verbatim;
  for (size_t at = 0; at < text.size();) {
    while (!verbatim.empty() && verbatim[0].end <= at) {
      verbatim = verbatim.subspan(1);
    }
    const size_t control_end = verbatim.empty() ? text.size() : verbatim[0].begin;
    const Token added = encoder.vocabulary().added_prefix(
        text.substr(at), options.control && control_end > at ? control_end - at : 0);
    if (added == kNoToken) {
      ++at;
      continue;
    }
    encode_up_to(at);
    tokens.push_back(added);
    done = at += bytes(added).size();
  }
  encode_up_to(text.size());
  if (options.start && state_->start && (tokens.empty() || tokens[0] != *state_->start)) {
    tokens.insert(tokens.begin(), *state_->start);
  }
  return tokens;
}

std::string Tokenizer::decode(std::span<const Token> tokens) const {
  std::string text;
  for (const Token token : tokens) {
    text += bytes(token);
  }
  if (state_->encoder->adds_space() && text.starts_with(' ')) {
    text.erase(0, 1);
  }
  return text;
}

TextStream::TextStream(Tokenizer tokenizer, bool continues)
    : tokenizer_(std::move(tokenizer)),
      skip_space_(!continues && tokenizer_.state_->encoder->adds_space()) {}

std::string TextStream::push(Token token) {
  std::string_view bytes = tokenizer_.bytes(token);
  if (tokenizer_.state_->encoder->vocabulary().is_control(token)) {
    return {};
  }
  if (std::exchange(skip_space_, false) && bytes.starts_with(' ')) {
    bytes.remove_prefix(1);
  }
  pending_ += bytes;
  std::string text;
  std::string_view rest = pending_;
  while (!rest.empty()) {
    const Utf8Char next = first_char(rest);
    if (next.unfinished) {
      break;
    }
    text += next.valid ? rest.substr(0, next.size) : kReplacementChar;
    rest.remove_prefix(next.size);
  }
  pending_.erase(0, pending_.size() - rest.size());
  return text;
}

std::string TextStream::finish() {
  return std::string(std::exchange(pending_, {}).empty() ? "" : kReplacementChar);
}

}  // namespace packdot
