// What each byte-level tokenizer does before it merges. The patterns are their makers'.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "io/family_tokens.h"

namespace packdot::tokenizer_keys {

constexpr std::string_view kDigitPattern = R"(\p{N})";
constexpr std::string_view kNumberPattern = R"(\p{N}+)";
constexpr std::string_view kTrailingSpacePattern = R"(\s+$)";
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kLlama3Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kGpt4oPattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kCjkPattern = "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+";
/// The letters that have case, as an older Unicode listed them.
constexpr std::string_view kCasedWordPattern =
    "\\s?[A-Za-z\u00B5\u00C0-\u00D6\u00D8-\u00F6\u00F8-\u01BA\u01BC-\u01BF\u01C4-\u0293\u0295-"
    "\u02AF\u0370-\u0373\u0376\u0377\u037B-\u037D\u037F\u0386\u0388-\u038A\u038C\u038E-\u03A1"
    "\u03A3-\u03F5\u03F7-\u0481\u048A-\u052F\u0531-\u0556\u10A0-\u10C5\u13A0-\u13F5\u13F8-\u13FD"
    "\u1C90-\u1CBA\u1CBD-\u1CBF\u1D00-\u1D2B\u1D6B-\u1D77\u1D79-\u1D9A\u1E00-\u1F15\u1F18-\u1F1D"
    "\u1F20-\u1F45\u1F48-\u1F4D\u1F50-\u1F57\u1F59\u1F5B\u1F5D\u1F5F-\u1F7D\u1F80-\u1FB4\u1FB6-"
    "\u1FBC\u1FBE\u1FC2-\u1FC4\u1FC6-\u1FCC\u1FD0-\u1FD3\u1FD6-\u1FDB\u1FE0-\u1FEC\u1FF2-\u1FF4"
    "\u1FF6-\u1FFC\u2102\u2107\u210A-\u2113\u2115\u2119-\u211D\u2124\u2126\u2128\u212A-\u212D"
    "\u212F-\u2134\u2139\u213C-\u213F\u2145-\u2149\u214E\u2183\u2184\u2C00-\u2C7B\u2C7E-\u2CE4"
    "\u2CEB-\u2CEE\u2CF2\u2CF3\uA640-\uA66D\uA680-\uA69B\uA722-\uA76F\uA771-\uA787\uA78B-\uA78E"
    "\uAB70-\uABBF\uFB00-\uFB06\uFB13-\uFB17\uFF21-\uFF3A\uFF41-\uFF5A\U00010400-\U0001044F"
    "\U000104B0-\U000104D3\U000104D8-\U000104FB\U00010C80-\U00010CB2\U00010CC0-\U00010CF2"
    "\U000118A0-\U000118DF\U0001E900-\U0001E943]+";

struct PreTokenizer {
  std::array<std::string_view, 4> names;     ///< the usual one, then its aliases
  std::array<std::string_view, 6> patterns;  ///< each cuts the pieces that the one before left
  bool nfc = false;
  bool whole_pieces = false;  ///< a piece that is a token skips merging
  bool add_bos = false;       ///< where the metadata does not say
  /// If a later one has the same patterns, the token by which a tokenizer.json is this one.
  std::string_view telltale;

  PreTokenizer with_single_digits() const {
    PreTokenizer other = *this;
    std::ranges::replace(other.patterns, kNumberPattern, kDigitPattern);
    return other;
  }
};

inline constexpr std::array kPreTokenizers = {
    PreTokenizer{.names = {"gpt-2", "phi-2"}, .patterns = {kGpt2Pattern}},
    PreTokenizer{.names = {"smollm", "starcoder", "refact"},
                 .patterns = {kDigitPattern, kGpt2Pattern}},
    PreTokenizer{.names = {"qwen2", "deepseek-r1-qwen"},
                 .patterns = {R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                              R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"},
                 .nfc = true},
    PreTokenizer{
        .names = {"qwen35"},
        .patterns = {R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
                     R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"},
        .nfc = true},
    PreTokenizer{.names = {"glm4"},
                 .patterns = {kLlama3Pattern},
                 .whole_pieces = true,
                 .telltale = kGlmTokens.telltale},
    PreTokenizer{.names = {"llama-bpe", "llama3", "llama-v3", "falcon3"},
                 .patterns = {kLlama3Pattern},
                 .whole_pieces = true,
                 .add_bos = true},
    PreTokenizer{.names = {"dbrx", "smaug-bpe"}, .patterns = {kLlama3Pattern}},
    PreTokenizer{
        .names = {"tekken", "pixtral"},
        .patterns =
            {R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
             R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
             R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)"},
        .whole_pieces = true,
        .add_bos = true},
    PreTokenizer{
        .names = {"minimax-m2"}, .patterns = {kGpt4oPattern}, .telltale = kMiniMaxTokens.telltale},
    PreTokenizer{.names = {"gpt-4o"}, .patterns = {kGpt4oPattern}, .whole_pieces = true},
    PreTokenizer{.names = {"minicpm5"},
                 .patterns = {R"(\p{N}{1,3})",
                              R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}+)"
                              R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"},
                 .whole_pieces = true},
    PreTokenizer{.names = {"deepseek-llm"},
                 .patterns = {R"([\r\n])", kCasedWordPattern,
                              "\\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+",
                              kTrailingSpacePattern, kCjkPattern, kNumberPattern}},
    PreTokenizer{
        .names = {"deepseek-coder"},
        .patterns = {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", kCjkPattern, kDigitPattern}},
};

}  // namespace packdot::tokenizer_keys
