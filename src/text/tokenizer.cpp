#include "packdot/tokenizer.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/check.h"
#include "text/added_tokens.h"
#include "text/tokenizer_model.h"
#include "text/unicode.h"

namespace packdot {
namespace {

namespace keys = tokenizer_keys;

/// Keeps offsets within 32 bits even after normalisation has tripled a text.
constexpr size_t kMaxTextBytes = size_t{1} << 29;
constexpr std::string_view kReplacementChar = "\xEF\xBF\xBD";

std::unique_ptr<TokenizerModel> make_model(const Metadata& metadata) {
  keys::check_has_tokenizer(metadata);
  const std::string model = metadata.text(keys::kModel).value_or("none");
  if (model == keys::kByteLevelModel) {
    return byte_level_model(metadata);
  }
  if (model == keys::kSentencePieceModel || model == keys::kGemmaModel) {
    return sentence_piece_model(metadata);
  }
  fail("the tokenizer '{}' is not supported (supported: {}, {}, {})", model, keys::kByteLevelModel,
       keys::kSentencePieceModel, keys::kGemmaModel);
}

/// Steps of llama.cpp's tokenizers that ours lack.
void refuse_other_normalizers(const Metadata& metadata) {
  for (const auto& [key, value] : metadata.entries()) {
    const bool normalizes =
        (key.starts_with("tokenizer.ggml.normalizer.") && key != keys::kGgmlNfc) ||
        key == "tokenizer.ggml.remove_extra_whitespaces" ||
        key == "tokenizer.ggml.precompiled_charsmap";
    const bool* on = std::get_if<bool>(&value);
    check(!normalizes || (on != nullptr && !*on), "{:.100} is not supported", key);
  }
}

/// Those that are found in the text as it is given, or else those found once it is `normalized`.
AddedTokens added_tokens(const Metadata& metadata, const TokenizerModel& model, bool normalized) {
  const auto flagged = [&](std::string_view key) {
    const std::vector<int64_t> ids = metadata.integers(key).value_or(std::vector<int64_t>());
    return std::set<int64_t>(ids.begin(), ids.end());
  };
  const auto lstrip = flagged(keys::kLstrip);
  const auto rstrip = flagged(keys::kRstrip);
  const auto single_word = flagged(keys::kSingleWord);
  const auto late = flagged(keys::kNormalized);
  const Vocabulary& vocabulary = model.vocabulary();
  std::vector<AddedToken> tokens;
  for (const Token token : vocabulary.added()) {
    if (late.contains(token) != normalized) continue;
    const std::string& bytes = vocabulary.bytes(token);
    tokens.push_back({normalized ? model.normalize(bytes, true) : bytes, token,
                      vocabulary.is_control(token), lstrip.contains(token), rstrip.contains(token),
                      single_word.contains(token)});
  }
  return AddedTokens(std::move(tokens));
}

}  // namespace

struct Tokenizer::State {
  explicit State(const Metadata& metadata)
      : model(make_model(metadata)),
        added(added_tokens(metadata, *model, false)),
        added_normalized(added_tokens(metadata, *model, true)) {
    refuse_other_normalizers(metadata);
    const Vocabulary& vocabulary = model->vocabulary();
    if (keys::needs_start(metadata) ||
        metadata.boolean(keys::kAddBos).value_or(model->adds_start())) {
      start = vocabulary.named(metadata, keys::kBos);
    }
    if (metadata.boolean(keys::kAddEos).value_or(false))
      end = vocabulary.named(metadata, keys::kEos);
  }

  /// `range` is a part of `text` that holds no added token but normalized ones.
  void encode(std::string_view text, TextRange range, const EncodeOptions& options,
              std::vector<Token>& tokens) const {
    if (added_normalized.empty()) {
      return model->encode({text.substr(range.begin, range.end - range.begin), range.begin == 0},
                           tokens);
    }
    // Piece by piece, which tells where the verbatim ones land.
    std::string normal;
    std::vector<TextRange> verbatim;
    size_t done = range.begin;
    const auto normalize_up_to = [&](size_t stop) {
      stop = std::min(stop, range.end);
      if (stop > done) {
        normal += model->normalize(text.substr(done, stop - done), done == range.begin);
        done = stop;
      }
      return normal.size();
    };
    for (auto next = std::ranges::upper_bound(options.verbatim, range.begin, {}, &TextRange::end);
         next != options.verbatim.end() && next->begin < range.end; ++next) {
      verbatim.push_back({normalize_up_to(next->begin), normalize_up_to(next->end)});
    }
    normalize_up_to(range.end);
    added_normalized.split(
        normal, {.control = options.control, .verbatim = verbatim}, tokens, [&](TextRange part) {
          model->encode({std::string_view(normal).substr(part.begin, part.end - part.begin),
                         range.begin + part.begin == 0, true},
                        tokens);
        });
  }

  std::unique_ptr<TokenizerModel> model;
  AddedTokens added;
  AddedTokens added_normalized;
  std::optional<Token> start;
  std::optional<Token> end;
};

std::optional<std::string> why_no_tokenizer(const Metadata& metadata) {
  if (keys::has_tokenizer(metadata)) return std::nullopt;
  return metadata.text(keys::kRefusal)
      .value_or("the model has none, as GGUF keys or as tokenizer.json");
}

Tokenizer::Tokenizer(const Metadata& metadata) : state_(std::make_shared<const State>(metadata)) {}

int Tokenizer::size() const { return state_->model->vocabulary().size(); }

std::optional<Token> Tokenizer::start_token() const { return state_->start; }

std::span<const Token> Tokenizer::end_tokens() const {
  return state_->model->vocabulary().end_tokens();
}

std::string_view Tokenizer::bytes(Token token) const {
  check(token >= 0 && token < size(), "token {} is outside the vocabulary of {} tokens", token,
        size());
  return state_->model->vocabulary().bytes(token);
}

std::vector<Token> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  check(text.size() <= kMaxTextBytes, "the text has {} bytes; the limit is {}", text.size(),
        kMaxTextBytes);
  std::vector<Token> tokens;
  state_->added.split(text, options, tokens,
                      [&](TextRange range) { state_->encode(text, range, options, tokens); });
  if (options.end && state_->end) tokens.push_back(*state_->end);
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
  if (state_->model->adds_space() && text.starts_with(' ')) {
    text.erase(0, 1);
  }
  return text;
}

bool Tokenizer::is_hidden(Token token) const {
  return bytes(token).empty() || state_->model->vocabulary().is_hidden(token);
}

TextStream::TextStream(Tokenizer tokenizer, bool continues)
    : tokenizer_(std::move(tokenizer)),
      skip_space_(!continues && tokenizer_.state_->model->adds_space()) {}

std::string TextStream::push(Token token) {
  if (tokenizer_.is_hidden(token)) return {};
  std::string_view bytes = tokenizer_.bytes(token);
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
