// With drafts too, every prediction is the model's own, which the Rig checks.
#include <gtest/gtest.h>

#include "engine/rig.h"
#include "support/devices.h"

namespace packdot {
namespace {

PACKDOT_DEVICE_SUITE(Speculating);

Checkpoint guessable(const Checkpoint& model) { return with_few_tokens(speaking(model)); }

DraftOptions by_model(const Checkpoint& model, int tokens) {
  return {.model = std::make_shared<Checkpoint>(guessable(model)), .tokens = tokens};
}

void expect_some_accepted_and_some_not(const EngineStatus& status) {
  EXPECT_GT(status.accepted_tokens, 0);
  EXPECT_LT(status.accepted_tokens, status.drafted_tokens);
}

TEST_P(Speculating, VerifiesRaggedBatchesFromEverySource) {
  const std::pair<Checkpoint, DraftOptions> kinds[] = {
      {windowed({true, false}), {.source = DraftSource::Ngram, .tokens = 3}},
      {hybrid(128, true), {.source = DraftSource::Mtp, .tokens = 2}},
      {hybrid(32), by_model(hybrid(16), 3)}};
  for (const auto& [model, draft] : kinds) {
    Rig rig(guessable(model), device(), {.context = 128, .sequences = 4, .draft = draft});
    for (int i = 0; i < 3; ++i)
      rig.add(request_for(random_tokens(i == 0 ? 55 : 3 + i, i), 20 - 3 * i, i));
    int64_t drafted = 0, accepted = 0;
    for (int i = 0; i < 3; ++i) {
      const Response response = rig.finish(i);
      EXPECT_EQ(response.tokens.size(), 20 - 3 * i);
      drafted += response.drafted_tokens, accepted += response.accepted_tokens;
    }
    const EngineStatus status = rig.batcher.status();
    expect_some_accepted_and_some_not(status);
    EXPECT_EQ(status.drafted_tokens, drafted);
    EXPECT_EQ(status.accepted_tokens, accepted);
    EXPECT_EQ(status.output_tokens, 20 + 17 + 14);
  }
}

TEST(Speculation, GivesEachRequestTheAnswerThatItWouldGetWithout) {
  const Checkpoint model = guessable(hybrid(16, true));
  const GrammarCompiler compiler{Tokenizer(model.metadata)};
  const auto answers = [&](const DraftOptions& draft, bool runs_ahead) {
    Rig rig(model, Device::open("reference", {.threads = 1}), {.context = 128, .draft = draft},
            runs_ahead);
    for (int i = 0; i < 5; ++i) {
      Request request = request_for(random_tokens(40 + i, i), 30, i);
      if (i == 0) request.sampling.temperature = 0;
      if (i == 1) request.sampling.frequency_penalty = 0.5F;
      if (i == 2) request.generation.stop = {"abc", "dda", "cab"};
      if (i == 3)
        request.generation.constraint = compiler.compile({Grammar::Kind::Regex, "(a[bc]){9}"});
      if (i == 4) request.score_from = 30;
      rig.add(request);
      for (int step = 0; step < 3; ++step) rig.batcher.step();
    }
    std::vector<std::tuple<std::vector<Token>, std::string, StopReason>> all;
    for (int i = 0; i < 5; ++i) {
      const Response response = rig.finish(i);
      all.emplace_back(response.tokens, response.text, response.reason);
    }
    if (draft.tokens > 0) expect_some_accepted_and_some_not(rig.batcher.status());
    return all;
  };
  const auto expected = answers({DraftSource::None}, true);
  EXPECT_EQ(answers({.source = DraftSource::Ngram, .tokens = 7}, true), expected);
  EXPECT_EQ(answers({.source = DraftSource::Mtp, .tokens = 2}, false), expected);
  EXPECT_EQ(answers(by_model(windowed(), 3), true), expected);
  EXPECT_EQ(answers({}, true), expected);
}

TEST(Speculation, SurvivesPreemptionCancellationAndSharedPrefixes) {
  KvOptions compressed = kv_preset("affine8");
  compressed.window = 64;
  const std::pair<Checkpoint, EngineOptions> kinds[] = {
      {windowed({true, false}), {.cache_bytes = 500'000, .draft = {.tokens = 5}}},
      {TinyModel().checkpoint(),
       {.kv = compressed, .cache_bytes = 700'000, .draft = {.tokens = 5}}},
      {hybrid(32, true), {.kv = compressed, .cache_bytes = 2'200'000, .draft = {.tokens = 2}}},
      {TinyModel().checkpoint(), {.cache_bytes = 1'000'000, .draft = by_model(hybrid(16), 2)}}};
  for (auto [model, options] : kinds) {
    options.context = 320, options.batch_tokens = 64;
    Rig rig(guessable(model), Device::open("auto", {.threads = 1}), options);
    constexpr int kRequests = 9;
    for (int i = 0; i < kRequests; ++i) {
      rig.add(request_for(joined(random_tokens(64 * (i % 3)), random_tokens(9 + 6 * i, 10 + i)), 90,
                          i));
      for (int step = 0; step < 6; ++step) {
        rig.batcher.step();
        ASSERT_LE(rig.batcher.status().cache_bytes_in_use, options.cache_bytes);
      }
      if (i % 4 == 1) rig.replies[i - 1].cancel();
    }
    for (int i = 0; i < kRequests; ++i)
      EXPECT_EQ(rig.finish(i).reason,
                i % 4 == 0 && i < 8 ? StopReason::Cancelled : StopReason::Limit);
    EXPECT_GT(rig.batcher.status().preemptions, 0);
    expect_some_accepted_and_some_not(rig.batcher.status());
  }
}

TEST(Speculation, KeepsAcceptedDraftsForTheNextTurn) {
  for (const Checkpoint& model : {hybrid(32, true), windowed()}) {
    Rig rig(guessable(model), Device::open("cpu", {.threads = 1}),
            {.context = 320, .draft = {.tokens = 3}});
    const std::vector<Token> prompt = random_tokens(150);
    const Response first = rig.run(request_for(prompt, 50));
    EXPECT_GT(first.accepted_tokens, 0);
    EXPECT_EQ(rig.run(request_for(joined(prompt, first.tokens), 9)).reused_tokens, 192);
  }
}

/// A step that runs ahead returns before the token of the pass that it has launched.
TEST(Speculation, RunsAheadUnlessDraftsPay) {
  Rig rig(speaking(), Device::open("cpu", {.threads = 1}), {});
  Request request = request_for(random_tokens(30), 100);
  rig.add(request);
  for (int pass = 1; pass <= 100; ++pass) {
    rig.batcher.step();
    ASSERT_EQ(rig.batcher.status().output_tokens, pass - 1);
  }
  EXPECT_EQ(rig.finish(0).drafted_tokens, 0);

  request.generation.allowed = {'a'};
  const int64_t passes = rig.batcher.status().passes;
  EXPECT_EQ(rig.run(request).text, std::string(100, 'a'));
  EXPECT_LT(rig.batcher.status().passes - passes, 25);
}

}  // namespace
}  // namespace packdot
