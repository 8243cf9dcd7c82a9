#pragma once

#include <array>
#include <cstdint>
#include <string_view>

// How a tokenizer is stored in metadata, for the code that writes it and the code that reads it.
namespace packdot::tokenizer_keys {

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
constexpr std::string_view kUnknown = "tokenizer.ggml.unknown_token_id";
constexpr std::string_view kPadding = "tokenizer.ggml.padding_token_id";
constexpr std::string_view kAddBos = "tokenizer.ggml.add_bos_token";
constexpr std::string_view kAddSpacePrefix = "tokenizer.ggml.add_space_prefix";
constexpr std::string_view kChatTemplate = "tokenizer.chat_template";

// Settings of tokenizer.json for which GGUF has no key.
/// "first" or "always": where a Metaspace pre-tokenizer puts its space.
constexpr std::string_view kPrependScheme = "tokenizer.packdot.prepend_scheme";
/// Present where they differ from the pre-tokenizer's own.
constexpr std::string_view kNfc = "tokenizer.packdot.nfc";
constexpr std::string_view kWholePieces = "tokenizer.packdot.whole_pieces";
/// Why a folder's tokenizer could not be read, for whatever needs one to say.
constexpr std::string_view kRefusal = "tokenizer.packdot.refusal";

constexpr std::string_view kByteLevelModel = "gpt2";
constexpr std::string_view kSentencePieceModel = "llama";
/// U+2581, SentencePiece's spelling of a space.
constexpr std::string_view kSpaceMark = "\xE2\x96\x81";
constexpr int64_t kMaxTokens = int64_t{1} << 22;

enum class TokenType : uint8_t { Normal = 1, Unknown, Control, UserDefined, Unused, Byte };

/// What a byte-level tokenizer does before it merges.
struct PreTokenizer {
  std::array<std::string_view, 4> names;     ///< the usual one, then its aliases
  std::array<std::string_view, 2> patterns;  ///< each cuts the pieces that the one before left
  bool nfc = false;
  bool whole_pieces = false;  ///< a piece that is a token skips merging
  bool add_bos = false;       ///< where the metadata does not say
};

constexpr std::string_view kDigitPattern = R"(\p{N})";
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

inline constexpr std::array kPreTokenizers = {
    PreTokenizer{.names = {"gpt-2", "phi-2"}, .patterns = {kGpt2Pattern}},
    PreTokenizer{.names = {"smollm", "starcoder", "refact"},
                 .patterns = {kDigitPattern, kGpt2Pattern}},
    PreTokenizer{.names = {"qwen2", "deepseek-r1-qwen"},
                 .patterns = {R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                              R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"},
                 .nfc = true},
    PreTokenizer{.names = {"llama-bpe", "llama3", "llama-v3", "falcon3"},
                 .patterns = {R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
                              R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"},
                 .whole_pieces = true,
                 .add_bos = true},
};

}  // namespace packdot::tokenizer_keys
