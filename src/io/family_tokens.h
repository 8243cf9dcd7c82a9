// What the tokens of some families mean, where their files do not say so reliably.
#pragma once

#include <array>
#include <string_view>

namespace packdot::tokenizer_keys {

struct FamilyTokens {
  std::string_view telltale;  ///< an added token that other families lack
  std::array<std::string_view, 2> ends;
  std::string_view no_end;  ///< it ends an answer in other families
  /// Control tokens that divide an answer, and that its reader therefore has to see.
  std::array<std::string_view, 7> marks;
};

// In Gemma's vocabularies, "</s>" is the tag of HTML.
inline constexpr FamilyTokens kGemma3Tokens = {.telltale = "<start_of_turn>", .no_end = "</s>"};
inline constexpr FamilyTokens kGemma4Tokens = {
    .telltale = "<|turn>",
    .ends = {"<turn|>", "<|tool_response>"},
    .no_end = "</s>",
    .marks = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>",
              "<tool_response|>", R"(<|"|>)"}};
inline constexpr FamilyTokens kGlmTokens = {.telltale = "[gMASK]",
                                            .ends = {"<|user|>", "<|observation|>"}};
inline constexpr FamilyTokens kHarmonyTokens = {
    .telltale = "<|return|>",
    .ends = {"<|return|>", "<|call|>"},
    .no_end = "<|end|>",
    .marks = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"}};
inline constexpr FamilyTokens kMiniMaxTokens = {
    .telltale = "[e~[", .ends = {"[e~["}, .marks = {"]<]minimax[>["}};

inline constexpr std::array kFamilyTokens = {kGemma4Tokens, kGemma3Tokens, kGlmTokens,
                                             kHarmonyTokens, kMiniMaxTokens};

}  // namespace packdot::tokenizer_keys
