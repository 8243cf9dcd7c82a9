// Speculative decoding changes only how soon the tokens come.
#include <gtest/gtest.h>

#include <bit>
#include <map>

#include "engine/requests.h"
#include "families/tensor_table.h"
#include "models/draft/sources.h"
#include "models/draft/speculator.h"
#include "models/rollback.h"
#include "packdot/interrupt.h"
#include "runtime/transfer.h"
#include "support/devices.h"
#include "support/refusal.h"
#include "support/warnings.h"

namespace packdot {
namespace {

using TokenList = std::vector<Token>;

PACKDOT_DEVICE_SUITE(Drafts);

Device one_thread(std::string_view name = "cpu") { return Device::open(name, {.threads = 1}); }

TokenList bytes_of(std::string_view text) { return {text.begin(), text.end()}; }

TEST(NgramDrafter, GoesOnAsTheLongestMatchDid) {
  const auto drafts = [](std::string_view text, int count) {
    NgramDrafter drafter;
    drafter.follow(bytes_of(text));
    return drafter.has_match() ? drafter.drafts(bytes_of(text), count) : TokenList();
  };
  EXPECT_EQ(drafts("the cat sat. a cat ran. the cat", 4), bytes_of(" sat"));
  EXPECT_EQ(drafts("ab1 ab2 ab", 1), bytes_of("2")) << "of equals, the latest";
  EXPECT_EQ(drafts("abcab", 7), bytes_of("cabcabc"));
  EXPECT_EQ(drafts("aaa", 2), bytes_of("aa"));
  for (const char* text : {"a", "aa", "abca"}) EXPECT_EQ(drafts(text, 1), TokenList()) << text;
}

TEST(NgramDrafter, LearnsFromTheAnswerWhatMatchesAreWorth) {
  const auto chance_after = [](const TokenList& answer) {
    TokenList all = random_tokens(300);
    NgramDrafter drafter;
    drafter.follow(all);
    for (const Token token : answer) all.push_back(token), drafter.follow(all);
    return drafter.chance(0);
  };
  const TokenList prompt = random_tokens(300);
  EXPECT_GT(chance_after({prompt.begin(), prompt.begin() + 100}), 0.98);
  TokenList pairs;  // each of which matches, and then goes on otherwise
  for (size_t i = 0; i < 200; i += 5) pairs.insert(pairs.end(), {prompt[i], prompt[i + 1]});
  EXPECT_LT(chance_after(pairs), 0.05);
}

TEST(DraftLengths, FollowTheChancesTheCostsAndTheBatch) {
  DraftCosts costs = {.pass = 0.25, .row = 0.04, .drafter_step = 0.3};
  const auto length = [&](double chance, size_t sequences = 1, bool steps = false) {
    const std::vector offers(sequences, DraftOffer{0, steps, std::vector(15, chance)});
    return best_lengths(offers, costs, 1000).front();
  };
  EXPECT_EQ(length(0.2), 0);
  EXPECT_EQ(length(0.5), 4);
  EXPECT_EQ(length(0.98), 15);
  EXPECT_EQ(length(0.7, 1, true), 2);
  EXPECT_EQ(length(0.7, 16), 2);
  EXPECT_EQ(length(0.7, 200), 0);
  costs.padded = [](int64_t rows) { return std::bit_ceil<uint64_t>(rows); };
  EXPECT_EQ(length(0.8), 7) << "padding is free to use";

  const DraftOffer offers[] = {{0, false, {0.5, 0.5}}, {}, {0, false, {0.99, 0.99, 0.99}}};
  EXPECT_EQ(best_lengths(offers, costs, 3), (std::vector<int64_t>{0, 0, 3}));
  EXPECT_EQ(equal_lengths(offers, 2, 3), (std::vector<int64_t>{2, 0, 1}));
}

/// CUDA rounds the operands of products to f16. A wrong key or state moves logits by far more.
float bound_on(const Device& device, float usual) {
  return device.info().name.starts_with("cuda") ? 6 * kFloatBound : usual;
}

TEST_P(Drafts, ThatAreTakenBackLeaveNoTrace) {
  const KvOptions compressed = kv_preset("affine8");
  for (const auto& [checkpoint, kv] : {std::pair(windowed({true, false}), KvOptions()),
                                       {windowed({true, false}), compressed},
                                       {hybrid(128, true), KvOptions()}}) {
    LanguageModel model(checkpoint, device(), {.context = 320, .kv = kv});
    LanguageModel whole(checkpoint, one_thread(), {.context = 320, .kv = kv});
    EXPECT_LT(std::ranges::max(errors_after_rollbacks(model, whole, 180, 205)),
              bound_on(device(), (kv.keys.mode == PageMode::Affine ? 3 : 1) * kFloatBound));
  }
}

TEST(Verify, TakesDraftsOutOfAnIndexAndOfAShortlistsBounds) {
  for (const KvOptions& kv : {KvOptions{.sparse = 1}, {.shortlist = {1, 64, 0}}}) {
    LanguageModel model(hybrid(16, true), one_thread(), {.context = 640, .kv = kv});
    LanguageModel whole(hybrid(16, true), one_thread(), {.context = 640, .kv = kv});
    EXPECT_LT(std::ranges::max(errors_after_rollbacks(model, whole, 500, 525)), kFloatBound);
  }
}

TEST(Verify, HoldsNoStateAndNoSnapshotOfARejectedDraft) {
  LanguageModel model(hybrid(32), one_thread(), {.sequences = 2});
  Sampler sampler({.temperature = 0, .logit_bias = {{7, 1000}}});
  Sequence sequence = model.new_sequence();
  run(model, sequence, random_tokens(61));
  const size_t before = model.kv_bytes_in_use();
  model.verify(sequence, {{1, 7, 2, 2, 2, 2}}, sampler);
  EXPECT_EQ(model.kv_bytes_in_use(), before);
  // The snapshot after 64 tokens now falls among accepted drafts.
  model.verify(sequence, {{1, 7, 7, 2}}, sampler);
  Sequence fork = model.fork(sequence);
  EXPECT_EQ(fork.cached_tokens(), 64);
  EXPECT_LT(distance(run(model, fork, {{3}}), run(model, sequence, {{3}})), kFloatBound);
}

TEST(Verify, LeavesOutWhatDoesNotFitAndRefusesBadTokens) {
  LanguageModel model(TinyModel().checkpoint(), one_thread(), {.context = 40, .batch_tokens = 4});
  Sampler sampler({.temperature = 0, .logit_bias = {{7, 1000}}});
  Sequence sequence = model.new_sequence();
  EXPECT_EQ(model.verify(sequence, TokenList(30, 7), sampler).size(), 4);
  EXPECT_TRUE(refuses([&] { model.verify(sequence, {}, sampler); }, "no token"));
  EXPECT_TRUE(refuses([&] { model.verify(sequence, {{1, 200}}, sampler); }, "token 200"));
  EXPECT_TRUE(refuses([&] { model.verify(sequence, TokenList(37, 7), sampler); }, "context of 40"));
  EXPECT_EQ(sequence.tokens().size(), 4);
}

/// Pearson's test of the pairs of tokens that come with one draft, against the model's own
/// probabilities. The draft is the likeliest token, which a wrong rule would favour or shun.
TEST(Verify, KeepsTheDistribution) {
  constexpr int kRuns = 3000, kTop = 3;
  LanguageModel model(TinyModel().checkpoint(), one_thread());
  const auto likeliest_after = [&](const TokenList& text) {
    const Logits logits = run_alone(model, text, Predict::Last);
    std::vector<std::pair<double, Token>> all;
    for (const float logit : logits) all.emplace_back(std::exp(logit), all.size());
    std::ranges::sort(all, std::greater());
    all.resize(kTop);
    const double sum = all[0].first + all[1].first + all[2].first;
    for (auto& [probability, token] : all) probability /= sum;
    return all;
  };
  const auto firsts = likeliest_after({5});
  std::map<TokenList, double> expected, seen;
  for (const auto& [p, first] : firsts) {
    for (const auto& [q, second] : likeliest_after({5, first}))
      expected[{first, second}] = kRuns * p * q;
  }
  Sampler sampler({.temperature = 1, .top_k = kTop, .top_p = 1, .min_p = 0});
  for (int i = 0; i < kRuns; ++i) {
    Sequence sequence = model.new_sequence();
    TokenList picks = model.verify(sequence, {{5, firsts[0].second}}, sampler);
    if (picks.size() == 1) picks.push_back(model.verify(sequence, picks, sampler).front());
    ++seen[picks];
  }
  ASSERT_EQ(seen.size(), expected.size());
  double chi_square = 0;
  for (const auto& [pair, count] : expected) chi_square += std::pow(seen[pair] - count, 2) / count;
  EXPECT_LT(chi_square, 26.1);  // which 8 degrees of freedom exceed once in 1,000 times
}

/// Two turns of a conversation.
std::vector<Generation> converse(const Checkpoint& checkpoint, const DraftOptions& draft,
                                 const SamplingOptions& sampling,
                                 const GenerationOptions& options) {
  LanguageModel model(checkpoint, one_thread("reference"), {.context = 200, .draft = draft});
  const Tokenizer tokenizer(checkpoint.metadata);
  Sequence sequence = model.new_sequence();
  Sampler sampler(sampling);
  std::vector<Generation> answers;
  TokenList prompt = random_tokens(40);
  for (int turn = 0; turn < 2; ++turn) {
    answers.push_back(generate(model, sequence, tokenizer, sampler, prompt, options));
    const TokenList all = joined(prompt, answers.back().tokens);
    EXPECT_GE(sequence.cached_tokens(), all.size() - 1);
    EXPECT_LE(sequence.cached_tokens(), all.size());
    prompt = joined({all.begin(), all.end() - 2}, random_tokens(3, 9));
  }
  return answers;
}

TEST(Speculation, GivesTheAnswerThatItWouldWithoutDrafts) {
  Checkpoint checkpoint = with_few_tokens(speaking(hybrid(16, true)));
  checkpoint.metadata.set(keys::kAllEos, TokenList{'d'});
  const GrammarCompiler compiler{Tokenizer(checkpoint.metadata)};
  const SamplingOptions warm = {.temperature = 1, .top_k = 0, .seed = 3, .suppressed = {'d'}};
  SamplingOptions penalized = warm;
  penalized.repetition_penalty = 1.1F, penalized.frequency_penalty = 0.3F;
  penalized.penalty_window = 6;
  const std::pair<SamplingOptions, GenerationOptions> requests[] = {
      {{.temperature = 0}, {.max_tokens = 30, .ignore_end = true}},
      {warm, {.max_tokens = 40, .stop = {"abca", "cbba"}}},
      {penalized, {.max_tokens = 40}},
      {{.temperature = 1, .seed = 1},
       {.constraint = compiler.compile({Grammar::Kind::Regex, "(a[bc]{2}){9}c"})}}};
  const DraftOptions sources[] = {{.source = DraftSource::Ngram, .tokens = 5},
                                  {.source = DraftSource::Mtp, .tokens = 3},
                                  {.model = std::make_shared<Checkpoint>(checkpoint), .tokens = 4},
                                  {}};
  int64_t accepted[4] = {}, drafted[4] = {};
  for (const auto& [sampling, options] : requests) {
    const auto expected = converse(checkpoint, {DraftSource::None}, sampling, options);
    for (int i = 0; i < 4; ++i) {
      const auto found = converse(checkpoint, sources[i], sampling, options);
      for (int turn = 0; turn < 2; ++turn) {
        EXPECT_EQ(found[turn].tokens, expected[turn].tokens) << "source " << i;
        EXPECT_EQ(found[turn].text, expected[turn].text);
        EXPECT_EQ(found[turn].reason, expected[turn].reason);
        EXPECT_EQ(found[turn].decode_steps, expected[turn].decode_steps);
        EXPECT_EQ(expected[turn].drafted_tokens, 0);
        accepted[i] += found[turn].accepted_tokens, drafted[i] += found[turn].drafted_tokens;
      }
    }
  }
  for (int i = 0; i < 4; ++i) {
    EXPECT_GT(accepted[i], 10) << "source " << i;
    EXPECT_LT(accepted[i], drafted[i]);
  }
}

TEST(Speculation, GoesOnAfterAnInterruptOrACallbackThatThrows) {
  const Checkpoint checkpoint = with_few_tokens(speaking(hybrid(16)));
  const auto answer = [&](const DraftOptions& draft, bool fails) {
    LanguageModel model(checkpoint, one_thread("reference"), {.context = 128, .draft = draft});
    Sequence sequence = model.new_sequence();
    Sampler sampler({.temperature = 0});
    // Each throws when it has counted down to 0.
    int texts = 0, polls = 0, failures = 0;
    const auto count_down = [](int& calls) { check(--calls != 0, "interrupted"); };
    Generator generator(model, sequence, Tokenizer(checkpoint.metadata), sampler, random_tokens(50),
                        {.on_text = [&](std::string_view) { count_down(texts); }});
    const InterruptScope scope([&] { count_down(polls); });
    for (int step = 0; step < 60 && generator.result().tokens.size() < 40; ++step) {
      texts = fails && step % 3 == 1 ? 2 : 0;
      polls = fails && step % 3 == 2 ? 1 + step * step / 4 : 0;
      try {
        generator.step();
      } catch (const Error&) {
        ++failures;
      }
    }
    EXPECT_EQ(failures > 5, fails);
    TokenList tokens = generator.result().tokens;
    tokens.resize(40);
    return tokens;
  };
  EXPECT_EQ(answer({.model = std::make_shared<Checkpoint>(checkpoint), .tokens = 3}, true),
            answer({DraftSource::None}, false));
}

/// After the sampler has overruled it, it must still guess just what the model would.
TEST(DraftModel, FollowsTheAnswerThroughRejections) {
  for (const Checkpoint& checkpoint : {speaking(hybrid(16)), speaking(windowed())}) {
    const Device device = one_thread();
    const TokenList prompt = random_tokens(120);
    const DraftOptions itself = {.model = std::make_shared<Checkpoint>(checkpoint), .tokens = 4};
    LanguageModel model(checkpoint, device, {.context = 320, .batch_tokens = 50, .draft = itself});
    Sequence sequence = model.new_sequence();
    Sampler sampler({.temperature = 0.2F});
    Generator generator(model, sequence, Tokenizer(checkpoint.metadata), sampler, prompt,
                        {.max_tokens = 100});
    TokenList ends;  // of the passes
    while (generator.step()) ends.push_back(std::ssize(generator.result().tokens));

    const TokenList all = joined(prompt, generator.result().tokens);
    sequence.truncate(0);
    const TokenList likeliest = model.greedy({{{&sequence, all, Predict::All}}});
    for (size_t pass = 1; pass < ends.size(); ++pass) {
      const int first = 120 + ends[pass - 1];
      int right = 0;
      while (right < 4 && all[first + right] == likeliest[first + right - 1]) ++right;
      EXPECT_EQ(ends[pass] - ends[pass - 1], 1 + right) << "at " << first;
    }
    EXPECT_GT(generator.result().accepted_tokens, 20);
    EXPECT_LT(generator.result().accepted_tokens, generator.result().drafted_tokens - 20);
  }
}

/// tests/python holds a whole prompt's drafts to an independent head.
TEST_P(Drafts, OfTheMtpHeadDoNotDependOnThePassesBefore) {
  const Checkpoint checkpoint = hybrid(32, true);
  const ModelSpec spec = spec_for_drafts(checkpoint, {});
  const TokenList text = random_tokens(70);
  const auto head_logits = [&](const Device& on, const std::vector<int64_t>& ends) {
    const ModelOptions options = {.context = 128, .sequences = 2, .batch_tokens = 128};
    Decoder decoder(checkpoint, spec, on, options, 0,
                    [&](const LayerSplit&) { return CachePlan(spec, options, on); });
    SequenceCache other(decoder.cache()), own(decoder.cache());
    for (const int64_t end : ends) {
      const auto tokens = Tokens(text).first(end).subspan(own.tokens());
      other.grow(1), own.grow(std::ssize(tokens));
      decoder.launch({{{Tokens(text).last(1), &other, 1}, {tokens, &own, end % 2}}},
                     {.logits = true});
      other.retire(), own.retire();
    }
    Logits logits;
    own.grow(1);
    for (const int32_t carried : {-1, 0}) {
      decoder.launch({{{Tokens(text).last(1), &own, 1, carried}}},
                     {.logits = true, .likeliest = true, .of_mtp = true}, decoder.likeliest());
      std::ranges::copy(to_host(on, decoder.logits()), std::back_inserter(logits));
      EXPECT_TRUE(own.add_draft());
    }
    return logits;
  };
  EXPECT_LT(
      distance(head_logits(device(), {9, 10, 11, 62, 63, 69}), head_logits(one_thread(), {69})),
      bound_on(device(), 2 * kFloatBound));
}

TEST(DraftSources, AreCheckedBeforeTheWeightsLoad) {
  const Checkpoint plain = speaking();
  const auto refusal = [](const Checkpoint& model, const DraftOptions& draft, const char* cause) {
    return refuses([&] { spec_for_drafts(model, draft); }, cause);
  };
  EXPECT_TRUE(refusal(plain, {.tokens = 16}, "0 to 15 drafts, not 16"));
  EXPECT_TRUE(refusal(plain, {DraftSource::Mtp}, "MTP head of a llama model"));
  EXPECT_TRUE(refusal(hybrid(16), {DraftSource::Mtp}, "has no MTP head"));

  const auto other = std::make_shared<Checkpoint>(plain);
  EXPECT_TRUE(refusal(plain, {DraftSource::Ngram, other}, "excludes other sources"));
  std::vector<std::string> tokens = *plain.metadata.texts(keys::kTokens);
  tokens['x'] = "<tool>";
  other->metadata.set(keys::kTokens, tokens);
  EXPECT_TRUE(refusal(plain, {.model = other}, "its token 120 is '<tool>', not 'x'"));

  Checkpoint broken = hybrid(16, true);
  EXPECT_TRUE(spec_for_drafts(broken, {}).has_mtp());
  EXPECT_FALSE(spec_for_drafts(broken, {DraftSource::Ngram}).has_mtp());
  set_tensor(broken, weight_name(TensorRole::MtpHiddenNorm, 3), {2}, {1, 1});
  EXPECT_TRUE(refusal(broken, {DraftSource::Mtp}, "blk.3.nextn.hnorm"));
  EXPECT_TRUE(warnings_of([&] {
                EXPECT_FALSE(spec_for_drafts(broken, {}).has_mtp());
              }).starts_with("the MTP head is left out"));
}

}  // namespace
}  // namespace packdot
