#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "core/check.h"
#include "packdot/metadata.h"

// How a tokenizer is stored in metadata, for the code that writes it and the code that reads it.
namespace packdot::tokenizer_keys {

constexpr std::string_view kPrefix = "tokenizer.";
constexpr std::string_view kModel = "tokenizer.ggml.model";
constexpr std::string_view kPre = "tokenizer.ggml.pre";
constexpr std::string_view kTokens = "tokenizer.ggml.tokens";
constexpr std::string_view kTypes = "tokenizer.ggml.token_type";
constexpr std::string_view kMerges = "tokenizer.ggml.merges";
constexpr std::string_view kScores = "tokenizer.ggml.scores";
constexpr std::string_view kBos = "tokenizer.ggml.bos_token_id";
constexpr std::string_view kEos = "tokenizer.ggml.eos_token_id";
constexpr std::string_view kEot = "tokenizer.ggml.eot_token_id";
constexpr std::string_view kEom = "tokenizer.ggml.eom_token_id";
constexpr std::string_view kAllEos = "tokenizer.ggml.eos_token_ids";
constexpr std::array<std::string_view, 3> kFimEnds = {"tokenizer.ggml.fim_pad_token_id",
                                                      "tokenizer.ggml.fim_rep_token_id",
                                                      "tokenizer.ggml.fim_sep_token_id"};
constexpr std::string_view kUnknown = "tokenizer.ggml.unknown_token_id";
constexpr std::string_view kPadding = "tokenizer.ggml.padding_token_id";
constexpr std::string_view kAddBos = "tokenizer.ggml.add_bos_token";
constexpr std::string_view kAddEos = "tokenizer.ggml.add_eos_token";
constexpr std::string_view kAddSpacePrefix = "tokenizer.ggml.add_space_prefix";
constexpr std::string_view kChatTemplate = "tokenizer.chat_template";
/// Each has its template under kChatTemplate, a dot and the name.
constexpr std::string_view kTemplateNames = "tokenizer.chat_templates";
/// llama.cpp's later names for kNfc and kPrependScheme.
constexpr std::string_view kGgmlNfc = "tokenizer.ggml.normalizer.nfc";
constexpr std::string_view kGgmlPrependScheme = "tokenizer.ggml.metaspace.prepend_scheme";

// Settings of tokenizer.json for which GGUF has no key.
/// "first", "always" or "never": where a Metaspace pre-tokenizer puts its space.
constexpr std::string_view kPrependScheme = "tokenizer.packdot.prepend_scheme";
/// Present where they differ from the pre-tokenizer's own.
constexpr std::string_view kNfc = "tokenizer.packdot.nfc";
constexpr std::string_view kWholePieces = "tokenizer.packdot.whole_pieces";
constexpr std::string_view kSingleDigits = "tokenizer.packdot.single_digits";
/// The ids of the added tokens that have each flag.
constexpr std::string_view kLstrip = "tokenizer.packdot.lstrip";
constexpr std::string_view kRstrip = "tokenizer.packdot.rstrip";
constexpr std::string_view kSingleWord = "tokenizer.packdot.single_word";
constexpr std::string_view kNormalized = "tokenizer.packdot.normalized";
/// Why a folder's tokenizer could not be read, for whatever needs one to say. It is never saved.
constexpr std::string_view kRefusal = "tokenizer.packdot.refusal";

constexpr std::string_view kByteLevelModel = "gpt2";
constexpr std::string_view kSentencePieceModel = "llama";
/// SentencePiece's spellings, with ranked merges in place of scores.
constexpr std::string_view kGemmaModel = "gemma4";
/// U+2581, SentencePiece's spelling of a space.
constexpr std::string_view kSpaceMark = "\xE2\x96\x81";
constexpr int64_t kMaxTokens = int64_t{1} << 22;

enum class TokenType : uint8_t { Normal = 1, Unknown, Control, UserDefined, Unused, Byte };

inline bool has_tokenizer(const Metadata& metadata) {
  const std::string model = metadata.text(kModel).value_or("none");
  return model != "none" && model != "no_vocab";
}

/// Gemma 4 does, though some of its files leave the start token to the chat template.
inline bool needs_start(const Metadata& metadata) { return metadata.text(kModel) == kGemmaModel; }

inline void check_has_tokenizer(const Metadata& metadata) {
  if (const auto refusal = metadata.text(kRefusal)) fail("{}", *refusal);
  check(has_tokenizer(metadata),
        "the model has no tokenizer: put a tokenizer.json beside it, or name one with --tokenizer");
}

}  // namespace packdot::tokenizer_keys
