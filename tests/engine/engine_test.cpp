#include <gtest/gtest.h>

#include <atomic>
#include <numeric>
#include <semaphore>

#include "engine/requests.h"
#include "models/budget.h"
#include "models/logits.h"
#include "support/devices.h"
#include "support/refusal.h"
#include "support/warnings.h"

namespace packdot {
namespace {

PACKDOT_DEVICE_SUITE(Embeddings);

Engine tiny_engine(const EngineOptions& options = {}) {
  return {speaking(), Device::open("cpu", {.threads = 1}), options};
}

TEST(Engine, StreamsWhatItWouldGiveWhole) {
  Engine engine = tiny_engine();
  const Response whole = engine.submit(request_for(random_tokens(9), 30)).get();
  Reply reply = engine.submit(request_for(random_tokens(9), 30));
  Response parts;
  while (!parts.done && reply.wait()) parts.append(reply.take());
  EXPECT_EQ(parts.tokens, whole.tokens);
  EXPECT_EQ(parts.text, whole.text);
  EXPECT_EQ(parts.logprobs.size(), 30);
  EXPECT_EQ(parts.decode_steps, 29);
  EXPECT_TRUE(reply.get().tokens.empty());
}

class EngineOnASmallGpu : public OnEveryDevice {};
INSTANTIATE_TEST_SUITE_P(, EngineOnASmallGpu, testing::ValuesIn(list_gpus()), device_name);

TEST_P(EngineOnASmallGpu, MakesRoomForItsContextAndAnswersAlike) {
  for (const Checkpoint& checkpoint : {speaking(), speaking(hybrid(32))}) {
    const EngineOptions options = {.context = 256, .sequences = 4, .batch_tokens = 64};
    const auto answers = [&](const Device& gpu) {
      Engine engine(checkpoint, gpu, options);
      std::vector<Request> requests = {request_for(random_tokens(70), 6),
                                       request_for(random_tokens(3), 6)};
      for (Request& request : requests) request.sampling.temperature = 0;
      std::vector<Token> tokens;
      for (Reply& reply : engine.submit(requests)) tokens = joined(tokens, reply.get().tokens);
      return tokens;
    };
    const Device small = with_room_for(0.5, device(), checkpoint,
                                       {.context = 256, .batch_tokens = 64, .snapshot_memory = 0});
    const std::string warnings = warnings_of([&] { EXPECT_EQ(answers(small), answers(device())); });
    EXPECT_NE(warnings.find("stay on the CPU"), std::string::npos) << warnings;
  }
}

TEST(Engine, DrawsFromTheModelsDistribution) {
  constexpr int kDraws = 3000;
  const std::vector<Token> prompt = random_tokens(1);
  std::vector<Request> requests;
  for (int seed = 0; seed < kDraws; ++seed) {
    requests.push_back(request_for(prompt, 1, seed));
    requests.back().sampling = {.temperature = 0.5F,
                                .top_k = 10,
                                .top_p = 1,
                                .min_p = 0,
                                .seed = static_cast<uint64_t>(seed)};
  }
  Engine engine = tiny_engine({.sequences = 64});
  std::map<Token, int> counts;
  for (Reply& reply : engine.submit(requests)) ++counts[reply.get().tokens.at(0)];
  ASSERT_EQ(counts.size(), 10);

  LanguageModel model(speaking(), Device::open("reference"));
  const Logits logits = run_alone(model, prompt);
  double total = 0;
  for (const auto& [token, count] : counts) total += std::exp(2 * logits[token]);
  double chi_square = 0;
  for (const auto& [token, count] : counts) {
    EXPECT_LT(std::ranges::count_if(logits,
                                    [&, own = logits[token]](float other) { return other > own; }),
              10);
    const double expected = kDraws * std::exp(2 * logits[token]) / total;
    chi_square += (count - expected) * (count - expected) / expected;
  }
  EXPECT_LT(chi_square, 27.9);  // 9 degrees of freedom, at 0.1%
}

TEST_P(Embeddings, AreTheHiddenStatesThatTheHeadSees) {
  // With this head, the logits are the first elements of the hidden state.
  Checkpoint model = speaking();
  std::vector<float> head(size_t{kVocabulary} * 256);
  for (size_t row = 0; row < kVocabulary; ++row) head[row * 257] = 1;
  set_tensor(model, "output.weight", {kVocabulary, 256}, head);
  const std::vector<Token> prompt = random_tokens(70);
  LanguageModel alone(model, device());
  const Logits logits = run_alone(alone, prompt);
  const auto unit = [](Logits values) {
    values.resize(kVocabulary);
    const float length =
        std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0F));
    for (float& value : values) value /= length;
    return values;
  };
  Logits sum(kVocabulary);
  for (size_t i = 0; i < logits.size(); ++i) sum[i % kVocabulary] += logits[i];

  Engine engine(model, device(), {.batch_tokens = 32});
  std::vector<Request> requests = {request_for(random_tokens(3), 9), {{prompt}}, {{prompt}}};
  requests[1].pooling = Pooling::Last;
  requests[2].pooling = Pooling::Mean;
  std::vector<Reply> replies = engine.submit(requests);
  const Logits last = replies[1].get().embedding;
  ASSERT_EQ(last.size(), 256);
  EXPECT_NEAR(std::inner_product(last.begin(), last.end(), last.begin(), 0.0), 1, 1e-6);
  EXPECT_LT(distance(unit(last), unit({logits.end() - kVocabulary, logits.end()})), 1e-3);
  EXPECT_LT(distance(unit(replies[2].get().embedding), unit(sum)), 1e-3);
  EXPECT_EQ(replies[0].get().tokens.size(), 9);
}

TEST(Engine, RefusesBadRequestsAtOnce) {
  Engine engine = tiny_engine();
  const auto refused = [&](auto change, std::string_view cause) {
    Request request = request_for(random_tokens(5), 1);
    change(request);
    return refuses([&] { engine.submit(request); }, cause);
  };
  EXPECT_TRUE(refused([](Request& r) { r.prompt.clear(); }, "the prompt is empty"));
  EXPECT_TRUE(refused([](Request& r) { r.prompt.resize(320); }, "no room in the context of 320"));
  EXPECT_TRUE(refused([](Request& r) { r.prompt[1] = kVocabulary; }, "outside the vocabulary"));
  EXPECT_TRUE(refused([](Request& r) { r.sampling.logit_bias[-1] = 1; }, "outside the vocabulary"));
  EXPECT_TRUE(refused([](Request& r) { r.generation.allowed = {999}; }, "outside the vocabulary"));
  EXPECT_TRUE(refused([](Request& r) { r.logprobs = 33; }, "0 to 32 alternatives"));
  EXPECT_TRUE(refused([](Request& r) { r.score_from = 0; }, "from 1 to 5"));
  EXPECT_TRUE(refuses([] { tiny_engine({.cache_bytes = 100}); }, "its first 64 tokens take"));
  EXPECT_TRUE(
      refuses([] { tiny_engine({.context = 300, .cache_bytes = 140'000}); }, "one of 128 does"));
  EXPECT_EQ(tiny_engine({.cache_bytes = 140'000}).options().context, 128);
  EXPECT_TRUE(engine.submit(request_for(random_tokens(320), 0)).get().tokens.empty());
}

TEST(Engine, QueuesUpToItsLimitAndCancelsWhenItGoes) {
  std::optional<Engine> engine = tiny_engine({.sequences = 1, .queue = 2});
  std::binary_semaphore go(0);
  std::atomic<int> notices = 0;
  Request first = request_for(random_tokens(5), 300);
  first.notify = [&] { ++notices; };
  first.generation.cancelled = [&, held = true]() mutable {
    if (std::exchange(held, false)) go.acquire();
    return false;
  };
  std::vector<Reply> replies =
      engine->submit({first, request_for({1}, 300), request_for({2}, 300)});
  EXPECT_THROW(engine->submit(request_for({3}, 1)), QueueFull);
  go.release();
  EXPECT_EQ(replies[0].get().tokens.size(), 300);
  EXPECT_EQ(notices, 1);
  engine.reset();
  EXPECT_TRUE(replies[2].wait_until_done(std::chrono::seconds(0)));
}

}  // namespace
}  // namespace packdot
