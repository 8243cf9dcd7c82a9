#include <string>
#include <vector>

#include "capi/calls.h"
#include "io/scratch.h"
#include "models/tiny_model.h"
#include "packdot/calibrate.h"
#include "packdot/generate.h"
#include "text/vocabularies.h"

namespace packdot {
namespace {

class CLanguage : public ScratchTest {
 protected:
  void SetUp() override {
    ScratchTest::SetUp();
    path = folder_ / "model.gguf";
    const Metadata vocabulary = byte_metadata(TinyModel::kVocabulary);
    for (const auto& [key, value] : vocabulary.entries()) source.metadata.set(key, value);
    source.metadata.set(
        keys::kChatTemplate,
        std::string("{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
                    "{% if add_generation_prompt %}>{% endif %}"));
    source.save(path);
    checkpoint = made(packdot_checkpoint_free, packdot_checkpoint_open, path.c_str(), nullptr);
    tokenizer = made(packdot_tokenizer_free, packdot_tokenizer_new, checkpoint.get());
    const auto device = made(packdot_device_free, packdot_device_open, "cpu", nullptr);
    const auto options = sized(packdot_model_options{.context = 100, .sequences = 2});
    model = made(packdot_model_free, packdot_model_load, device.get(), checkpoint.get(), &options);
    sequence = made(packdot_sequence_free, packdot_sequence_new, model.get(), nullptr);
  }

  LanguageModel expected_model() const {
    return {source, Device::open("cpu"), {.context = 100, .sequences = 2}};
  }

  std::string path;
  Checkpoint source = TinyModel().checkpoint();
  std::shared_ptr<packdot_sequence> sequence;  // freed after its model
  std::shared_ptr<packdot_checkpoint> checkpoint;
  std::shared_ptr<packdot_tokenizer> tokenizer;
  std::shared_ptr<packdot_model> model;
  const std::vector<Token> prompt = random_tokens(9);
};

TEST_F(CLanguage, ACheckpointIsQuantisedSavedAndReadByName) {
  const std::string other = folder_ / "other.gguf";
  const auto converted =
      made(packdot_checkpoint_free, packdot_checkpoint_open, path.c_str(), "q8_0");
  ASSERT_TRUE(succeeds(packdot_checkpoint_save(converted.get(), other.c_str())));
  const auto saved = made(packdot_checkpoint_free, packdot_checkpoint_open, other.c_str(), nullptr);
  EXPECT_EQ(packdot_checkpoint_name(saved.get(), 0), source.tensors[0].name);
  EXPECT_EQ(packdot_checkpoint_name(saved.get(), source.tensors.size()), nullptr);
  const auto table =
      made(packdot_packed_free, packdot_checkpoint_read, saved.get(), "token_embd.weight");
  auto arrays = sized(packdot_arrays{});
  packdot_packed_arrays(table.get(), &arrays);
  EXPECT_STREQ(arrays.format, "q8_0");
  EXPECT_EQ(arrays.rows, TinyModel::kVocabulary);
  packdot_packed* none = nullptr;
  EXPECT_TRUE(fails(packdot_checkpoint_read(saved.get(), "nothing", &none), PACKDOT_ERROR,
                    "no tensor nothing"));
}

TEST_F(CLanguage, ACheckpointIsCalibratedWithTypesForSingleTensors) {
  const std::string text(400, 'a'), ours = folder_ / "c.gguf", expected = folder_ / "cpp.gguf";
  const char* rule = "ffn_down=q8_0";
  auto options = sized(packdot_calibrate_options{.type = "q4_0",
                                                 .text = text.c_str(),
                                                 .tokens = 256,
                                                 .device = "cpu",
                                                 .tensor_types = &rule,
                                                 .tensor_type_count = 1});
  ASSERT_TRUE(succeeds(packdot_write_calibrated(checkpoint.get(), ours.c_str(), &options)));
  write_calibrated(Checkpoint::open(path), expected,
                   {.type = "q4_0",
                    .quantize = {.tensor_types = {rule}},
                    .text = text,
                    .tokens = 256,
                    .device = "cpu"});
  const Checkpoint written = Checkpoint::open(ours);
  EXPECT_EQ(written.find("blk.0.ffn_down.weight")->type, "q8_0");
  for (const CheckpointTensor& tensor : Checkpoint::open(expected).tensors)
    EXPECT_EQ(dequantize(written.find(tensor.name)->read()), dequantize(tensor.read()));

  options.type = nullptr;
  options.bytes = 1000;
  EXPECT_TRUE(fails(packdot_write_calibrated(checkpoint.get(), (ours + "2").c_str(), &options),
                    PACKDOT_ERROR, "does not fit"));
}

TEST_F(CLanguage, AdaptersRunApartOrMerged) {
  const auto factor = [](const char* name, int64_t rows, int64_t cols) {
    PackedMatrix matrix = random_matrix(Format::F32, rows, cols, rows);
    return CheckpointTensor{
        name, {rows, cols}, "f32", matrix.nbytes(), [matrix] { return matrix; }};
  };
  const std::vector<int64_t>& shape = source.find("blk.0.ffn_down.weight")->shape;
  Checkpoint file = {.tensors = {factor("blk.0.ffn_down.weight.lora_a", 2, shape[1]),
                                 factor("blk.0.ffn_down.weight.lora_b", shape[0], 2)}};
  file.metadata.set("general.architecture",
                    source.metadata.text("general.architecture").value_or(""));
  file.metadata.set("general.type", std::string("adapter"));
  file.metadata.set("adapter.type", std::string("lora"));
  const std::string adapter = folder_ / "tuned.gguf";
  file.save(adapter);

  const packdot_lora lora = {.path = adapter.c_str(), .scale = 50};
  const auto device = made(packdot_device_free, packdot_device_open, "reference", nullptr);
  const auto logits_of = [&](const packdot_checkpoint_options& opening, const char* name) {
    const auto whole = sized(opening);
    const auto own =
        made(packdot_checkpoint_free, packdot_checkpoint_open_with, path.c_str(), &whole);
    const auto options = sized(packdot_model_options{.adapters = &lora, .adapter_count = 1});
    const auto loaded =
        made(packdot_model_free, packdot_model_load, device.get(), own.get(), &options);
    const auto sequence =
        made(packdot_sequence_free, packdot_sequence_new_adapted, loaded.get(), name);
    const packdot_input input = {sequence.get(), prompt.data(), prompt.size()};
    std::vector<float> logits(TinyModel::kVocabulary);
    EXPECT_TRUE(succeeds(packdot_logits(loaded.get(), &input, 1, logits.data(), logits.size())));
    return logits;
  };
  const std::vector<float> chosen = logits_of({}, "tuned");
  const auto distance = [&](const std::vector<float>& other) {
    float most = 0;
    for (size_t i = 0; i < other.size(); ++i) most = std::max(most, std::abs(other[i] - chosen[i]));
    return most;
  };
  EXPECT_GT(distance(logits_of({}, "")), 0.1);
  EXPECT_EQ(distance(logits_of({.loras = &lora, .lora_count = 1}, "")), 0);
  EXPECT_LT(distance(logits_of({.merge_loras = true, .loras = &lora, .lora_count = 1}, "")), 0.005);
}

TEST_F(CLanguage, AnEngineAnswersScoresAndEmbeds) {
  const auto device = made(packdot_device_free, packdot_device_open, "cpu", nullptr);
  const auto options = sized(packdot_engine_options{.context = 100, .sequences = 4});
  const auto engine =
      made(packdot_engine_free, packdot_engine_new, device.get(), checkpoint.get(), &options);
  const auto submit = [&](const packdot_request& request) {
    const packdot_request whole = sized(request);
    return made(packdot_reply_free, packdot_submit, engine.get(), &whole);
  };
  const auto generate = sized(packdot_generate_options{.max_tokens = 5});
  const packdot_logit_bias bias = {'x', 99};
  const auto answer = submit({.json = R"({"messages": [{"role": "user", "content": "Hi"}]})",
                              .generate = &generate,
                              .biases = &bias,
                              .bias_count = 1});
  const auto score =
      submit({.tokens = prompt.data(), .count = 9, .score_from = 8, .alternatives = 1});
  const auto embedding =
      submit({.tokens = prompt.data(), .count = 9, .pooling = PACKDOT_POOL_MEAN});

  std::string text;
  auto response = sized(packdot_response{});
  while (!response.done) {
    ASSERT_TRUE(succeeds(packdot_reply_take(answer.get(), -1, &response)));
    text += response.text;
  }
  EXPECT_EQ(text, "xxxxx");
  EXPECT_EQ(response.reason, PACKDOT_TOKEN_LIMIT);

  LanguageModel alone = expected_model();
  Sequence own = alone.new_sequence();
  ASSERT_TRUE(succeeds(packdot_reply_take(score.get(), -1, &response)));
  ASSERT_EQ(response.logprob_rows, 1);
  EXPECT_EQ(response.logprobs[0].token, prompt[8]);
  EXPECT_EQ(response.logprobs[1].token, alone.greedy({{{&own, std::span(prompt).first(8)}}})[0]);
  ASSERT_TRUE(succeeds(packdot_reply_take(embedding.get(), -1, &response)));
  EXPECT_EQ(response.embedding_size, 256);

  const auto empty = sized(packdot_request{});
  packdot_reply* none = nullptr;
  EXPECT_TRUE(
      fails(packdot_submit(engine.get(), &empty, &none), PACKDOT_ERROR, "the prompt is empty"));
}

TEST_F(CLanguage, TextTellsTheSizeThatItNeeds) {
  const packdot_message messages[] = {{"user", "Hi"}};
  size_t count = 0;
  EXPECT_TRUE(fails(packdot_encode_chat(tokenizer.get(), messages, 1, nullptr, nullptr, 0, &count),
                    PACKDOT_TOO_SMALL, "capacity is 0"));
  std::vector<Token> tokens(count);
  ASSERT_TRUE(succeeds(
      packdot_encode_chat(tokenizer.get(), messages, 1, nullptr, tokens.data(), count, &count)));
  std::string text(32, ' ');
  ASSERT_TRUE(
      succeeds(packdot_decode(tokenizer.get(), tokens.data(), count, text.data(), 32, &count)));
  EXPECT_EQ(text.substr(0, count), "user:Hi;>");
  std::vector<Token> plain(count);
  ASSERT_TRUE(succeeds(packdot_encode(tokenizer.get(), text.data(), count, PACKDOT_ENCODE_START,
                                      plain.data(), count, &count)));
  EXPECT_EQ(plain, tokens);
}

TEST_F(CLanguage, AModelTellsOfItsWindow) {
  auto info = sized(packdot_model_info{.experts = -1, .chosen_experts = -1});
  source.metadata.set("llama.attention.sliding_window", 24);
  source.metadata.set("llama.attention.sliding_window_pattern", std::vector{true, true});
  path = folder_ / "windowed.gguf";
  source.save(path);
  checkpoint = made(packdot_checkpoint_free, packdot_checkpoint_open, path.c_str(), nullptr);
  const auto device = made(packdot_device_free, packdot_device_open, "cpu", nullptr);
  model = made(packdot_model_free, packdot_model_load, device.get(), checkpoint.get(), nullptr);
  ASSERT_TRUE(succeeds(packdot_model_describe(model.get(), &info)));
  EXPECT_EQ(std::tuple(info.experts, info.chosen_experts, info.sliding_window),
            std::tuple(0, 0, 24));
}

TEST_F(CLanguage, ForksGetTheirLogitsInOneBatch) {
  auto info = sized(packdot_model_info{});
  ASSERT_TRUE(succeeds(packdot_model_describe(model.get(), &info)));
  EXPECT_EQ(info.context, 100);
  std::vector<float> logits(2 * info.vocabulary);
  const packdot_input first = {sequence.get(), prompt.data(), 9};
  EXPECT_TRUE(
      fails(packdot_logits(model.get(), &first, 1, logits.data(), 5), PACKDOT_ERROR, "not 5"));
  ASSERT_TRUE(succeeds(packdot_logits(model.get(), &first, 1, logits.data(), info.vocabulary)));
  ASSERT_TRUE(succeeds(packdot_sequence_truncate(sequence.get(), 7)));
  const auto fork = made(packdot_sequence_free, packdot_sequence_new, model.get(), sequence.get());
  const packdot_input both[] = {{sequence.get(), &prompt[7], 2}, {fork.get(), prompt.data(), 1}};
  ASSERT_TRUE(succeeds(packdot_logits(model.get(), both, 2, logits.data(), logits.size())));

  LanguageModel expected = expected_model();
  Sequence a = expected.new_sequence();
  expected.logits({{{&a, prompt}}});
  a.truncate(7);
  Sequence b = expected.fork(a);
  EXPECT_EQ(logits,
            expected.logits({{{&a, std::span(prompt).last(2)}, {&b, std::span(prompt).first(1)}}}));
  std::vector<Token> held(9);
  size_t count = 0;
  ASSERT_TRUE(succeeds(packdot_sequence_tokens(sequence.get(), held.data(), 9, &count)));
  EXPECT_EQ(held, prompt);
}

TEST_F(CLanguage, GenerationStreamsAndCanBeEnded) {
  LanguageModel expected = expected_model();
  Sequence own = expected.new_sequence();
  Sampler sampler({.temperature = 0.9F, .top_k = 20, .top_p = 1, .min_p = 0, .seed = 5});
  const Generation answer =
      generate(expected, own, Tokenizer(source.metadata), sampler, prompt, {30});

  std::string text;
  auto options =
      sized(packdot_generate_options{.on_text =
                                         [](const char* piece, size_t bytes, void* user) {
                                           static_cast<std::string*>(user)->append(piece, bytes);
                                           return true;
                                         },
                                     .user = &text,
                                     .max_tokens = 30,
                                     .seed = 5,
                                     .temperature = 0.9F,
                                     .top_k = 20});
  auto result = sized(packdot_generation{});
  const auto run = [&] {
    return packdot_generate(model.get(), tokenizer.get(), {sequence.get(), prompt.data(), 9},
                            &options, &result);
  };
  ASSERT_TRUE(succeeds(run()));
  EXPECT_EQ(text, answer.text);
  EXPECT_EQ(result.tokens, 30);
  EXPECT_EQ(result.reason, PACKDOT_TOKEN_LIMIT);

  options.on_text = [](const char*, size_t, void*) { return false; };
  ASSERT_TRUE(succeeds(run()));
  EXPECT_EQ(result.reason, PACKDOT_CANCELLED);
  EXPECT_EQ(result.reused_tokens, 8);
  options.on_text = [](const char*, size_t, void*) -> bool { throw 1; };
  EXPECT_TRUE(fails(run(), PACKDOT_ERROR, "callback"));
}

TEST_F(CLanguage, ADraftModelSparesPasses) {
  const auto device = made(packdot_device_free, packdot_device_open, "cpu", nullptr);
  auto draft = sized(packdot_draft_options{.model = checkpoint.get(), .tokens = 3});
  const auto options = sized(packdot_model_options{.draft = &draft});
  model = made(packdot_model_free, packdot_model_load, device.get(), checkpoint.get(), &options);
  sequence = made(packdot_sequence_free, packdot_sequence_new, model.get(), nullptr);
  const auto how = sized(packdot_generate_options{.max_tokens = 9});
  auto result = sized(packdot_generation{});
  ASSERT_TRUE(
      succeeds(packdot_generate(model.get(), tokenizer.get(),
                                {sequence.get(), prompt.data(), prompt.size()}, &how, &result)));
  EXPECT_EQ(result.tokens, 9);
  EXPECT_EQ(result.drafted_tokens, 6);
  EXPECT_EQ(result.accepted_tokens, 6);

  draft = sized(packdot_draft_options{.source = "mtp"});
  const auto with_mtp = sized(packdot_engine_options{.draft = &draft});
  packdot_engine* engine = nullptr;
  const auto start = [&] {
    return packdot_engine_new(device.get(), checkpoint.get(), &with_mtp, &engine);
  };
  EXPECT_TRUE(fails(start(), PACKDOT_ERROR, "MTP head"));
  draft.source = "eagle";
  EXPECT_TRUE(fails(start(), PACKDOT_INVALID_ARGUMENT, "not 'eagle'"));
}

TEST_F(CLanguage, TheGuardsAndWarningsOfTheCommandHold) {
  EXPECT_TRUE(fails(packdot_checkpoint_save(checkpoint.get(), path.c_str()), PACKDOT_ERROR,
                    "will not overwrite"));
  packdot_checkpoint* none = nullptr;
  auto options = sized(packdot_checkpoint_options{.type = "tq2_0"});
  EXPECT_TRUE(fails(packdot_checkpoint_open_with(path.c_str(), &options, &none), PACKDOT_ERROR,
                    "not trained for tq2_0"));
  options.force = true;
  for (const bool pure : {false, true}) {
    options.pure = pure;
    const auto forced =
        made(packdot_checkpoint_free, packdot_checkpoint_open_with, path.c_str(), &options);
    const auto head =
        made(packdot_packed_free, packdot_checkpoint_read, forced.get(), "output.weight");
    auto arrays = sized(packdot_arrays{});
    packdot_packed_arrays(head.get(), &arrays);
    EXPECT_STREQ(arrays.format, pure ? "tq2_0" : "q6_k");
  }

  std::string warnings;
  packdot_set_warning_handler(
      [](const char* message, void* user) { *static_cast<std::string*>(user) += message; },
      &warnings);
  options.type = "q8_0";
  made(packdot_checkpoint_free, packdot_checkpoint_open_with, path.c_str(), &options);
  packdot_set_warning_handler(nullptr, nullptr);
  EXPECT_EQ(warnings, "--pure does nothing with q8_0");
}

}  // namespace
}  // namespace packdot
