#include "packdot/tokenizer.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "support/cases.h"
#include "support/refusal.h"
#include "text/vocabularies.h"

namespace packdot {
namespace {

using Tokens = std::vector<Token>;

/// Laid out like byte_level_metadata; earlier pieces score higher.
Metadata sentence_piece_metadata(const std::vector<std::string>& pieces) {
  std::vector<std::string> tokens;
  for (int byte = 0; byte < 256; ++byte) {
    tokens.push_back(fmt::format("<0x{:02X}>", byte));
  }
  std::vector<int32_t> types(256, 6);
  tokens.insert(tokens.end(), {"<s>", "</s>", "<think>"});
  types.insert(types.end(), {3, 3, 4});
  tokens.insert(tokens.end(), pieces.begin(), pieces.end());
  types.resize(tokens.size(), 1);
  std::vector<float> scores;
  for (size_t id = 0; id < tokens.size(); ++id) {
    scores.push_back(-static_cast<float>(id));
  }
  Metadata metadata;
  metadata.set(keys::kModel, std::string("llama"));
  metadata.set(keys::kTokens, tokens);
  metadata.set(keys::kTypes, types);
  metadata.set(keys::kScores, scores);
  metadata.set(keys::kBos, uint32_t{kStart});
  return metadata;
}

/// The tokens of a text, separated by bars.
std::string pieces(const Metadata& metadata, std::string_view text) {
  const Tokenizer tokenizer(metadata);
  std::string result;
  for (const Token token : tokenizer.encode(text)) {
    result.append(result.empty() ? "" : "|").append(tokenizer.bytes(token));
  }
  return result;
}

TEST(Tokenizer, MergesTheEarliestPairAndTheLeftmostOnTies) {
  const Metadata metadata = byte_level_metadata("gpt-2", {"b c", "a a", "a b", "a bc"});
  EXPECT_EQ(pieces(metadata, "abc"), "abc");
  EXPECT_EQ(pieces(metadata, "aaa"), "aa|a");
  EXPECT_EQ(pieces(metadata, "aabc"), "aa|bc");
}

TEST(Tokenizer, PreTokenizersGroupDigitsDifferently) {
  const std::vector<std::string> merges = {"1 1", "11 11"};
  EXPECT_EQ(pieces(byte_level_metadata("gpt-2", merges), "11111"), "1111|1");
  EXPECT_EQ(pieces(byte_level_metadata("llama3", merges), "11111"), "11|1|11");
  EXPECT_EQ(pieces(byte_level_metadata("qwen2", merges), "111"), "1|1|1");
  EXPECT_EQ(pieces(byte_level_metadata("smollm", merges), "111"), "1|1|1");
}

TEST(Tokenizer, Llama3TakesAWholePieceWithoutMerging) {
  const std::vector<std::string> merges = {"b c", "a b", "ab c"};
  EXPECT_EQ(pieces(byte_level_metadata("llama-bpe", merges), "abc"), "abc");
  EXPECT_EQ(pieces(byte_level_metadata("qwen2", merges), "abc"), "a|bc");
}

TEST(Tokenizer, OnlyQwenNormalises) {
  const std::string text = "e\u0301 q\u0307\u0323 \u1100\u1161\u11A7";
  const Tokenizer qwen(byte_level_metadata("qwen2"));
  const Tokenizer llama(byte_level_metadata("llama-bpe"));
  EXPECT_EQ(qwen.decode(qwen.encode(text)), "\u00E9 q\u0323\u0307 \uAC00\u11A7");
  EXPECT_EQ(llama.decode(llama.encode(text)), text);
}

TEST(Tokenizer, SentencePieceJoinsByScoreAndFallsBackToBytes) {
  Metadata metadata = sentence_piece_metadata({"bc", "ab", "▁a", "▁", "a", "b", "c"});
  EXPECT_EQ(pieces(metadata, "abc é"), " a|bc| |\xC3|\xA9");
  EXPECT_EQ(pieces(metadata, ""), "");
  EXPECT_EQ(pieces(metadata, " a<think>a"), " | a|<think>| a");
  metadata.set(keys::kPrependScheme, std::string("first"));
  EXPECT_EQ(pieces(metadata, " a<think>a"), " a|<think>|a");
  metadata.set(keys::kAddSpacePrefix, false);
  EXPECT_EQ(pieces(metadata, "ab"), "ab");
}

TEST(Tokenizer, ControlTokensAppearOnlyWhereAllowed) {
  const Tokenizer tokenizer(byte_level_metadata("qwen2"));
  EXPECT_EQ(tokenizer.encode("<s><think>"), (Tokens{'<', 's', '>', kThink}));
  EXPECT_EQ(tokenizer.encode("<<s>", {.control = true}), (Tokens{'<', kStart}));
  const std::vector<TextRange> verbatim = {{5, 6}};
  EXPECT_EQ(tokenizer.encode("<s><s><s>", {.control = true, .verbatim = verbatim}),
            (Tokens{kStart, '<', 's', '>', kStart}));
  const Tokenizer merging(sentence_piece_metadata({"<s", "<", "s", ">"}));
  EXPECT_EQ(std::ranges::count(merging.encode("<s>"), kStart), 0);
}

TEST(Tokenizer, StartTokenFollowsTheModelAndIsNeverDoubled) {
  Metadata metadata = byte_level_metadata("llama-bpe");
  EXPECT_EQ(Tokenizer(metadata).encode("a", {.start = true}), (Tokens{kStart, 'a'}));
  EXPECT_EQ(Tokenizer(metadata).encode("<s>", {.start = true, .control = true}), Tokens{kStart});
  metadata.set(keys::kAddBos, false);
  EXPECT_EQ(Tokenizer(metadata).encode("a", {.start = true}), Tokens{'a'});
  EXPECT_FALSE(Tokenizer(byte_level_metadata("qwen2")).start_token());
}

TEST(Tokenizer, GathersEndTokens) {
  Metadata metadata = byte_level_metadata("qwen2");
  metadata.set(keys::kEos, uint32_t{9});
  metadata.set(keys::kEot, uint32_t{7});
  metadata.set(keys::kAllEos, std::vector<int32_t>{9, 8});
  EXPECT_TRUE(std::ranges::equal(Tokenizer(metadata).end_tokens(), Tokens{7, 8, 9, kEnd}));
}

TEST(Tokenizer, KnowsWhatEndsAnAnswerInEachFamily) {
  const auto ends = [](const std::vector<std::string>& added) {
    Metadata metadata = byte_level_metadata("qwen2");
    add_tokens(metadata, added, keys::TokenType::Control);
    const Tokenizer tokenizer(metadata);
    return tokenizer.decode(tokenizer.end_tokens().subspan(1));
  };
  EXPECT_EQ(ends({"<|end|>", "<|user|>", "</s>"}), "<|end|></s>");
  EXPECT_EQ(ends({"<|return|>", "<|end|>", "<|call|>"}), "<|return|><|call|>");
  EXPECT_EQ(ends({"<start_of_turn>", "<end_of_turn>", "</s>"}), "<end_of_turn>");
  EXPECT_EQ(ends({"<|turn>", "<turn|>", "<|tool_response>", "<tool_response|>", "</s>"}),
            "<turn|><|tool_response>");
  EXPECT_EQ(ends({"[gMASK]", "<|user|>", "<|assistant|>", "<|observation|>"}),
            "<|user|><|observation|>");
  EXPECT_EQ(ends({"]~b]", "[e~["}), "[e~[");
}

TEST(Tokenizer, ShowsTheMarksOfChannelsButNeverReadsThemInAMessage) {
  Metadata metadata = byte_level_metadata("qwen2");
  add_tokens(metadata, {"<|turn>"}, keys::TokenType::Control);
  add_tokens(metadata, {"<|channel>"}, keys::TokenType::UserDefined);
  const Tokenizer tokenizer(metadata);
  EXPECT_EQ(tokenizer.encode("<|channel>", {.control = true}), Tokens{kFirstMerged + 1});
  EXPECT_EQ(tokenizer.encode("<|channel>").size(), 10);
  EXPECT_TRUE(tokenizer.is_hidden(kFirstMerged));
  EXPECT_FALSE(tokenizer.is_hidden(kFirstMerged + 1));
}

TEST(Tokenizer, OfGemmaJoinsOnlyTheListedPairs) {
  enum : Token { kAbc = kFirstMerged, kAb, kBc, kA, kB, kC, kSpace };
  Metadata metadata = sentence_piece_metadata({"abc", "ab", "bc", "a", "b", "c", "▁"});
  metadata.set(keys::kModel, std::string("gemma4"));
  metadata.set(keys::kMerges, std::vector<std::string>{"b c", "a b", "ab c"});
  metadata.set(keys::kAddBos, false);
  EXPECT_EQ(Tokenizer(metadata).encode("abc ab", {.start = true}),
            (Tokens{kStart, kA, kBc, kSpace, kAb}));
}

TEST(Tokenizer, AnyBytesRoundTripAndStreamAsWholeUtf8) {
  std::mt19937 random(1);
  for (const Metadata& metadata : {byte_level_metadata("llama-bpe", {"a b"}),
                                   sentence_piece_metadata({"ab", "▁", "a", "b"})}) {
    const Tokenizer tokenizer(metadata);
    for (int round = 0; round < 500; ++round) {
      std::string text(random() % 40, 0);
      std::ranges::generate(text, [&] { return static_cast<char>(random()); });
      const Tokens tokens = tokenizer.encode(text);
      ASSERT_EQ(tokenizer.decode(tokens), text);
      TextStream stream(tokenizer);
      for (const Token token : tokens) {
        const std::string part = stream.push(token);
        ASSERT_EQ(valid_prefix(part), part.size());
      }
    }
  }
}

TEST(Tokenizer, RandomTextsRoundTripThroughRandomVocabularies) {
  constexpr const char* kPres[] = {"gpt-2", "smollm", "qwen2", "llama-bpe"};
  // Nothing here changes under NFC.
  constexpr const char* kParts[] = {"a",  "b", "c", "1",  "2",    " ",   " ",       "\n",    "\r\n",
                                    "'s", "!", "é", "世", "🙂", "<s>", "<think>", "\u00A0"};
  for_cases(40, [&](Draw& draw) {
    std::vector<std::string> known = {"a", "b", "c", "1", "2", "Ġ"};
    std::vector<std::string> merges;
    for (int count = draw.size(60); count > 0; --count) {
      const std::string left = draw.among(known);
      const std::string right = draw.among(known);
      if (left.size() + right.size() > 12 || std::ranges::count(known, left + right) > 0) continue;
      merges.push_back(left + ' ' + right);
      known.push_back(left + right);
    }
    for (std::string& piece : known) piece = replace_all(piece, "Ġ", "▁");
    const Tokenizer tokenizer(draw.one_in(3) ? sentence_piece_metadata(known)
                                             : byte_level_metadata(draw.among(kPres), merges));
    const bool spaced = tokenizer.bytes(kEnd) == "</s>";
    for (int round = 0; round < 20; ++round) {
      std::string text;
      for (int count = draw.size(200); count > 0; --count) text += draw.among(kParts);
      // SentencePiece puts a space after an added token, as it does before the text.
      if (spaced) text = replace_all(text, "<think>", "think");
      const Tokens tokens = tokenizer.encode(text);
      ASSERT_EQ(tokenizer.decode(tokens), text);
      ASSERT_EQ(std::ranges::count(tokens, kStart), 0) << text;
      TextStream stream(tokenizer);
      std::string streamed;
      for (const Token token : tokens) streamed += stream.push(token);
      ASSERT_EQ(streamed + stream.finish(), text);
    }
  });
}

// Each of these would take minutes if a step were quadratic.
TEST(Tokenizer, TakesVeryLongWords) {
  constexpr size_t kSize = 1 << 20;
  const Tokenizer qwen(byte_level_metadata("qwen2", {"a a", "aa aa"}));
  EXPECT_EQ(qwen.encode(std::string(kSize, 'a')), Tokens(kSize / 4, kFirstMerged + 1));
  EXPECT_EQ(qwen.encode(std::string(kSize, ' ') + "a").size(), kSize + 1);
  EXPECT_EQ(qwen.encode(replace_all(std::string(kSize / 4, 'x'), "x", "\u0301\u0323")).size(),
            kSize);
  const Tokenizer llama(sentence_piece_metadata({"aa", "a", "▁"}));
  EXPECT_EQ(llama.encode(std::string(kSize, 'a')).size(), 1 + kSize / 2);
}

TEST(Tokenizer, RefusesWhatItCannotRead) {
  const auto with = [](std::string_view key, Metadata::Value value) {
    Metadata metadata = byte_level_metadata("qwen2");
    metadata.set(key, std::move(value));
    return [metadata] { Tokenizer{metadata}; };
  };
  EXPECT_TRUE(refuses([] { Tokenizer{Metadata()}; }, "no tokenizer"));
  EXPECT_TRUE(refuses(with(keys::kModel, std::string("bert")), "'bert'"));
  EXPECT_TRUE(refuses(with(keys::kPre, std::string("viking")), "'viking'"));
  EXPECT_TRUE(refuses(with(keys::kEos, uint32_t{999}), "eos_token_id is 999"));
  EXPECT_TRUE(refuses(with(keys::kTypes, std::vector<int32_t>{1}), "1 entries for 259"));
  EXPECT_TRUE(refuses(with(keys::kMerges, std::vector<std::string>{"ab"}), "not two tokens"));
  EXPECT_TRUE(refuses([] { Tokenizer(byte_level_metadata("qwen2")).bytes(259); }, "token 259"));
}

TEST(TextStream, HoldsBackAndReplacesBrokenCharacters) {
  TextStream stream(Tokenizer(byte_level_metadata("qwen2")));
  EXPECT_EQ(stream.push(0xE2), "");
  EXPECT_EQ(stream.push(0x82), "");
  EXPECT_EQ(stream.push(0xAC), "€");
  EXPECT_EQ(stream.push(0xE2), "");
  EXPECT_EQ(stream.push('a'), "\uFFFDa");
  EXPECT_EQ(stream.push(kEnd), "");
  EXPECT_EQ(stream.push(kThink), "<think>");
  EXPECT_EQ(stream.push(0xED), "");
  EXPECT_EQ(stream.push(0xA0), "\uFFFD\uFFFD");  // the start of a surrogate
  EXPECT_EQ(stream.push(0xF0), "");
  EXPECT_EQ(stream.finish(), "\uFFFD");
  EXPECT_EQ(stream.finish(), "");
}

TEST(TextStream, DropsTheFirstSpaceUnlessItContinuesAText) {
  const Tokenizer tokenizer(sentence_piece_metadata({"▁a"}));
  TextStream stream(tokenizer);
  EXPECT_EQ(stream.push(kFirstMerged), "a");
  EXPECT_EQ(stream.push(kFirstMerged), " a");
  EXPECT_EQ(TextStream(tokenizer, true).push(kFirstMerged), " a");
}

}  // namespace
}  // namespace packdot
