// Whatever the batches, the prefix cache and pre-emption do, every prediction is the model's own.
#include "engine/batcher.h"

#include <gtest/gtest.h>

#include <random>

#include "engine/rig.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

PACKDOT_DEVICE_SUITE(Batching);

Device cpu() { return Device::open("cpu", {.threads = 1}); }

TEST_P(Batching, MixesPromptsAnswersAndScores) {
  Rig rig(speaking(), device(), {.sequences = 3, .batch_tokens = 48});
  for (int i = 0; i < 5; ++i) {
    Request request = request_for(random_tokens(1 + 21 * i, i), 9 - 2 * i, i);
    if (i % 2 == 1) request.score_from = 3;
    rig.add(request);
  }
  for (int i = 0; i < 5; ++i) {
    const Response response = rig.finish(i);
    EXPECT_EQ(response.tokens.size(), 9 - 2 * i);
    EXPECT_EQ(response.prompt_logprobs.size(), i % 2 == 1 ? 21 * i - 2 : 0);
  }
  EXPECT_LT(rig.batcher.status().passes, 20);
}

TEST_P(Batching, PadsAnswersApartFromThePromptsThatArrive) {
  for (const Checkpoint& model : {hybrid(32), windowed({true, false})}) {
    Rig rig(speaking(model), device(), {.context = 128, .batch_tokens = 32});
    for (int i = 0; i < 4; ++i) {
      rig.add(request_for(random_tokens(i < 3 ? 2 : 70, i), 6, i));
      if (i == 2) rig.batcher.step();
    }
    for (int i = 0; i < 4; ++i) EXPECT_EQ(rig.finish(i).tokens.size(), 6);
  }
}

TEST(Batcher, DrawsWhatOneSamplerWouldWhetherOrNotItRunsAhead) {
  const Checkpoint model = speaking();
  const Device device = Device::open("reference");
  const auto request = [](int i) {
    Request each = request_for(random_tokens(3 + i, i), 10, i);
    each.sampling.frequency_penalty = static_cast<float>(i);
    each.sampling.logit_bias = {{'x', 5}};
    if (i == 1) each.generation.stop = {"x"};
    if (i == 2) each.generation.allowed = {'a', 'b', 'c'};
    return each;
  };
  for (const bool runs_ahead : {false, true}) {
    Rig rig(model, device, {.sequences = 3}, runs_ahead);
    for (int i = 0; i < 4; ++i) rig.add(request(i));
    LanguageModel alone(model, device);
    for (int i = 0; i < 4; ++i) {
      Sequence sequence = alone.new_sequence();
      Sampler sampler(request(i).sampling);
      const Generation expected = generate(alone, sequence, Tokenizer(model.metadata), sampler,
                                           request(i).prompt, request(i).generation);
      const Response response = rig.finish(i);
      EXPECT_EQ(response.tokens, expected.tokens);
      EXPECT_EQ(response.text, expected.text);
      EXPECT_EQ(response.reason, i == 1 ? StopReason::StopString : StopReason::Limit);
    }
  }
}

struct Kind {
  const char* name;
  Checkpoint (*model)();
  const char* kv;
  uint64_t tight_bytes;  ///< for about two requests
};

void PrintTo(const Kind& kind, std::ostream* out) { *out << kind.name; }

class EveryCache : public testing::TestWithParam<Kind> {
 protected:
  static Rig rig_with(EngineOptions options) {
    options.context = 320;
    options.kv = kv_preset(GetParam().kv);
    if (name_of(options.kv.keys) != "f16") options.kv.window = 64;
    return {speaking(GetParam().model()), Device::open("auto", {.threads = 1}), options};
  }
};

INSTANTIATE_TEST_SUITE_P(
    , EveryCache,
    testing::Values(Kind{"plain", [] { return TinyModel().checkpoint(); }, "f16", 500'000},
                    Kind{"compressed", [] { return TinyModel().checkpoint(); }, "affine8", 700'000},
                    Kind{"windowed", [] { return windowed(); }, "f16", 500'000},
                    Kind{"half_windowed",
                         [] {
                           return windowed({true, false});
                         },
                         "f16", 500'000},
                    Kind{"recurrent", [] { return hybrid(32); }, "f16", 900'000}),
    [](const auto& each) { return each.param.name; });

TEST_P(EveryCache, GoesOnFromTheLastTurnOfAConversation) {
  Rig rig = rig_with({});
  const std::vector<Token> first = random_tokens(150);
  const Response answer = rig.run(request_for(first, 50));
  EXPECT_EQ(answer.reused_tokens, 0);
  EXPECT_EQ(rig.run(request_for(joined(joined(first, answer.tokens), random_tokens(9, 2)), 3))
                .reused_tokens,
            192);
  // As when a template drops the reasoning of earlier answers.
  EXPECT_EQ(rig.run(request_for(joined(first, random_tokens(30, 3)), 3)).reused_tokens, 128);
}

TEST_P(EveryCache, LearnsWherePromptsPart) {
  Rig rig = rig_with({.batch_tokens = 100});
  for (int i = 0; i < 4; ++i) {
    const Response response =
        rig.run(request_for(joined(random_tokens(70), random_tokens(230, 5 + i)), 2));
    if (i != 1) {
      EXPECT_EQ(response.reused_tokens, i == 0 ? 0 : 64);
    }
  }
}

TEST_P(EveryCache, ComputesOnceWhatArrivesTogether) {
  Rig rig = rig_with({});
  for (int i = 0; i < 4; ++i) rig.add(request_for(random_tokens(150), 4, i));
  for (int i = 0; i < 4; ++i) EXPECT_EQ(rig.finish(i).reused_tokens, i == 0 ? 0 : 128);
}

TEST_P(EveryCache, PreemptsAndCancelsWithinItsBudget) {
  Rig rig = rig_with({.batch_tokens = 64, .cache_bytes = GetParam().tight_bytes});
  std::mt19937 random(1);
  constexpr int kRequests = 15;
  for (int i = 0; i < kRequests; ++i) {
    const auto own = random_tokens(static_cast<int>(1 + random() % 60), 10 + i);
    rig.add(request_for(joined(random_tokens(64 * (i % 3)), own), 90, i));
    for (int step = 0; step < 9; ++step) {
      rig.batcher.step();
      ASSERT_LE(rig.batcher.status().cache_bytes_in_use, GetParam().tight_bytes);
    }
    if (i % 5 == 4) rig.replies[i - 1].cancel();
  }
  for (int i = 0; i < kRequests; ++i) {
    const Response response = rig.finish(i);
    EXPECT_EQ(response.reason, i % 5 == 3 ? StopReason::Cancelled : StopReason::Limit);
    EXPECT_EQ(response.tokens.size() == 90, i % 5 != 3);
  }
  EXPECT_GT(rig.batcher.status().preemptions, 0);
}

TEST_P(EveryCache, HoldsARequestAsLongAsTheContextThatItClaims) {
  const EngineOptions options = {.kv = kv_preset(GetParam().kv),
                                 .cache_bytes = GetParam().tight_bytes / 2};
  Rig rig(speaking(GetParam().model()), cpu(), options);
  const int context = rig.batcher.options().context;
  EXPECT_EQ(rig.run(request_for(random_tokens(context - 3), 9)).reason, StopReason::ContextFull);
}

TEST(Batcher, FreesThePagesOfACancelledRequestInTheNextStep) {
  Rig rig(speaking(), cpu(), {.batch_tokens = 16, .prefix_cache = false});
  rig.add(request_for(random_tokens(300), 5));
  rig.batcher.step();
  EXPECT_GT(rig.batcher.status().cache_bytes_in_use, 0);
  rig.replies.clear();
  EXPECT_FALSE(rig.batcher.step());
  EXPECT_EQ(rig.batcher.status().cache_bytes_in_use, 0);
}

TEST_P(Batching, KeepsAFailureToItsOwnRequest) {
  Checkpoint model = speaking();
  const auto edit = [&](const std::string& name, int64_t rows, auto change) {
    std::vector<float> values = dequantize(model.find(name)->read());
    change(values);
    set_tensor(model, name, {rows, 256}, values);
  };
  // Token 0 alone has a first channel, on which the first MLP overflows.
  edit("token_embd.weight", kVocabulary, [](auto& table) {
    for (size_t token = 0; token < kVocabulary; ++token) table[256 * token] = token == 0 ? 100 : 0;
  });
  edit("blk.0.attn_output.weight", 256, [](auto& values) { std::fill_n(values.begin(), 256, 0); });
  for (const char* name : {"blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"})
    edit(name, 256, [](auto& values) { values[0] = 1e20F; });
  if (device().uses_handles()) GTEST_SKIP() << "WGSL does not promise to keep an infinity";
  const auto safe = [](int count) {
    Request request = request_for(std::vector<Token>(count, 7), 6);
    request.sampling.suppressed = {0};
    return request;
  };
  Request poisoned = safe(70);
  poisoned.prompt[66] = 0;
  Request banned = safe(5);
  banned.generation.allowed = {0};
  Request throwing = safe(6);
  throwing.generation.on_text = [](std::string_view) { throw Error("the reader has gone"); };

  Rig rig(model, device(), {});
  for (const Request& request : {safe(9), poisoned, banned, throwing, safe(11)}) rig.add(request);
  EXPECT_EQ(rig.finish(0).tokens.size(), 6);
  EXPECT_EQ(rig.finish(4).tokens.size(), 6);
  EXPECT_TRUE(refuses([&] { rig.replies[1].take(); }, "not finite"));
  EXPECT_TRUE(refuses([&] { rig.replies[2].take(); }, "no token is allowed"));
  EXPECT_TRUE(refuses([&] { rig.replies[3].take(); }, "the reader has gone"));
  EXPECT_EQ(rig.run(safe(70)).tokens.size(), 6);
}

}  // namespace
}  // namespace packdot
