// Every CPU kernel on several threads, and what docs/library.md lets callers do on theirs.
#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <thread>

#include "core/memory.h"
#include "core/parallel.h"
#include "io/flux/parts.h"
#include "models/flux/shapes.h"
#include "models/flux/vae_shapes.h"
#include "models/logits.h"
#include "packdot/chat.h"
#include "packdot/image_pipeline.h"
#include "packdot/quantize.h"
#include "support/refusal.h"
#include "text/vocabularies.h"

namespace packdot {
namespace {

constexpr int kThreads = 3;

void on_each_thread(const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  for (int i = 0; i < kThreads; ++i) threads.emplace_back(work, i);
}

/// A prompt, and then a step, for each of two sequences.
Logits last_logits(const Checkpoint& checkpoint, int threads, int length,
                   const KvOptions& kv = {}) {
  LanguageModel model(checkpoint, Device::open("cpu", {.threads = threads}),
                      {.context = 512, .sequences = 2, .kv = kv});
  const std::vector<Token> tokens = random_tokens(length);
  Sequence first = model.new_sequence();
  Sequence second = model.new_sequence();
  model.greedy({{{&first, tokens}, {&second, Tokens(tokens).first(5), Predict::All}}});
  return model.logits({{{&first, Tokens(tokens).first(1)}, {&second, Tokens(tokens).last(1)}}});
}

// Threads change only where attention splits its sums. That can tip the rounding of an activation
// to int8, which moves a logit by a few hundredths at most; a lost task moves it by about 1.
constexpr float kThreadBound = 0.05F;

TEST(Threads, DoNotChangeALanguageModelsLogits) {
  const Checkpoint floats = TinyModel{}.checkpoint();
  for (const char* type : {"f16", "q4_k_m", "w8a8"}) {
    const auto on = [&](int threads) {
      return last_logits(quantize(floats, type, {.threads = threads}), threads, 50);
    };
    EXPECT_LE(distance(on(kThreads), on(1)), kThreadBound) << type;
  }
}

TEST(Threads, DoNotChangeWhatACacheHolds) {
  const Checkpoint packed = quantize(TinyModel{}.checkpoint(), "q4_0");
  KvOptions shortlisted = kv_preset("compact");
  shortlisted.shortlist = {.pages = 1, .sink = 64, .recent = 64};
  for (const KvOptions& kv : {shortlisted, KvOptions{.sparse = 1}}) {
    EXPECT_LE(distance(last_logits(packed, kThreads, 400, kv), last_logits(packed, 1, 400, kv)),
              kThreadBound);
  }
}

TEST(Threads, DoNotChangeAPicture) {
  const flux::VaeConfig vae = {
      .latent_channels = 2, .widths = {16, 8, 8, 8}, .blocks = 1, .groups = 2};
  ImageModel model = {with_random_values(flux::transformer_tensors({64, 16, 96, 1, 1, 8, 16, 16})),
                      with_random_values(flux::vae_tensors(vae))};
  model.vae.metadata.set(flux::kNormGroupsKey, vae.groups);
  const auto on = [&](int threads) {
    ImagePipeline pipeline(model, Device::open("cpu", {.threads = threads}),
                           {.denoiser = {.types = {"bf16"}}});
    const Text text = {30, [] { return seeded_noise(0, 30 * 16); }};
    const auto rgb = pipeline.generate(text, {80, 48}, {.steps = 2}).picture.rgb;
    return std::vector<float>(rgb.begin(), rgb.end());
  };
  EXPECT_LE(distance(on(kThreads), on(1)), 1);
}

TEST(Threads, PassAnErrorOutOfALoop) {
  const auto fail_twice = [](int64_t first, int64_t /*end*/) {
    if (first == 3 || first == 4) throw Error("a task failed");
  };
  EXPECT_TRUE(refuses([&] { parallel_for(100, 1, kThreads, fail_twice); }, "a task failed"));
}

TEST(Callers, ShareACheckpointAmongDevicesOfTheirOwn) {
  const Checkpoint checkpoint = quantize(TinyModel{}.checkpoint(), "q8_0", {.threads = 1});
  const Logits expected = last_logits(checkpoint, 2, 8);
  on_each_thread([&](int) {
    const std::shared_ptr<std::byte> claimed = allocate_host(32 << 20);
    EXPECT_EQ(last_logits(checkpoint, 2, 8), expected);
  });
}

TEST(Callers, HandAModelFromThreadToThread) {
  LanguageModel model(TinyModel{}.checkpoint(), Device::open("cpu", {.threads = 2}));
  const std::vector<Token> tokens = random_tokens(3);
  const Logits expected = run_alone(model, tokens);
  Sequence sequence = model.new_sequence();
  for (int i = 0; i < 3; ++i) {
    std::jthread([&] {
      EXPECT_LE(distance(run(model, sequence, Tokens(tokens).subspan(i, 1)), rows(expected, i)),
                kFloatBound);
    }).join();
  }
}

TEST(Callers, ShareATokenizerAndATemplate) {
  Metadata metadata = byte_level_metadata("qwen2", {"a b"});
  metadata.set(keys::kChatTemplate,
               std::string("{% set n = namespace(a='') %}{% for m in messages %}"
                           "{% set n.a = n.a ~ m.content %}{% endfor %}{{ n.a }}<|im_end|>"));
  const Tokenizer tokenizer(metadata);
  const ChatTemplate chat(metadata, tokenizer);
  on_each_thread([&](int thread) {
    for (int i = 0; i < 100; ++i) {
      const std::string text = "ab é " + std::to_string(thread * i);
      EXPECT_EQ(tokenizer.decode(chat.encode({{{"user", text}}})), text + "<|im_end|>");
    }
  });
}

}  // namespace
}  // namespace packdot
