// Tokenizers, language models and generation.
#include <vector>

#include "capi/handles.h"
#include "packdot/generate.h"
#include "packdot/prompts.h"

using namespace packdot;
using namespace packdot::capi;

struct packdot_tokenizer {
  Prompts value;
};

struct packdot_model {
  LanguageModel value;
};

struct packdot_sequence {
  Sequence value;
};

namespace {

const Tokenizer& tokenizer_of(const packdot_tokenizer* handle) {
  return deref(handle, "tokenizer").value.tokenizer();
}

ModelInput input_of(const packdot_input& input) {
  return {&deref(input.sequence, "the input's sequence").value,
          span_of(input.tokens, input.count, "the input's tokens")};
}

}  // namespace

AnswerChoices capi::choices_of(const packdot_generate_options& given) {
  const auto unless_zero = [](auto value) {
    return value != 0 ? std::optional(value) : std::nullopt;
  };
  AnswerChoices choices = {.temperature = unless_zero(given.temperature),
                           .top_k = unless_zero(given.top_k),
                           .top_p = unless_zero(given.top_p),
                           .min_p = unless_zero(given.min_p),
                           .seed = unless_zero(given.seed),
                           .repetition_penalty = unless_zero(given.repetition_penalty),
                           .presence_penalty = unless_zero(given.presence_penalty),
                           .frequency_penalty = unless_zero(given.frequency_penalty),
                           .penalty_window = unless_zero(given.penalty_window),
                           .max_tokens = unless_zero(given.max_tokens),
                           .ignore_model = given.ignore_model_sampling};
  if (!given.recommended_sampling) {
    choices.temperature = given.temperature;
    choices.top_k = given.top_k;
    choices.top_p = or_default(given.top_p, 1.0F);
    choices.min_p = given.min_p;
  }
  if (given.stop != nullptr || given.stop_count > 0) {
    std::vector<std::string>& strings = choices.stop.emplace();
    for (const char* stop : span_of(given.stop, given.stop_count, "stop"))
      strings.emplace_back(text_of(stop, "a stop string"));
  }
  return choices;
}

packdot_status packdot_tokenizer_new(const packdot_checkpoint* checkpoint,
                                     packdot_tokenizer** tokenizer) {
  return created(tokenizer,
                 [&] { return Prompts(deref(checkpoint, "checkpoint").value.metadata); });
}

packdot_status packdot_encode(const packdot_tokenizer* tokenizer, const char* text, size_t bytes,
                              uint32_t flags, int32_t* tokens, size_t capacity, size_t* count) {
  return guarded([&] {
    require(flags <= (PACKDOT_ENCODE_START | PACKDOT_ENCODE_CONTROL | PACKDOT_ENCODE_END),
            "unknown flags {:#x}", flags);
    const EncodeOptions options = {.start = (flags & PACKDOT_ENCODE_START) != 0,
                                   .control = (flags & PACKDOT_ENCODE_CONTROL) != 0,
                                   .end = (flags & PACKDOT_ENCODE_END) != 0};
    const std::string_view view(span_of(text, bytes, "text").data(), bytes);
    write_all<Token>(tokenizer_of(tokenizer).encode(view, options), tokens, capacity, count);
  });
}

packdot_status packdot_encode_chat(const packdot_tokenizer* tokenizer,
                                   const packdot_message* messages, size_t message_count,
                                   const packdot_chat_options* options, int32_t* tokens,
                                   size_t capacity, size_t* count) {
  return guarded([&] {
    const packdot_chat_options given = read_optional(options, "options");
    std::vector<ChatMessage> all;
    for (const packdot_message& message : span_of(messages, message_count, "messages")) {
      all.push_back({std::string(text_of(message.role, "a message's role")),
                     std::string(text_of(message.content, "a message's content"))});
    }
    const ChatOptions chat = {!given.no_generation_prompt,
                              given.no_thinking ? std::optional(false) : std::nullopt};
    write_all<Token>(deref(tokenizer, "tokenizer").value.chat().encode(all, chat), tokens, capacity,
                     count);
  });
}

packdot_status packdot_decode(const packdot_tokenizer* tokenizer, const int32_t* tokens,
                              size_t token_count, char* text, size_t capacity, size_t* count) {
  return guarded([&] {
    const auto given = span_of(tokens, token_count, "tokens");
    write_all<char>(tokenizer_of(tokenizer).decode(given), text, capacity, count);
  });
}

void packdot_tokenizer_free(packdot_tokenizer* tokenizer) { delete tokenizer; }

DraftOptions packdot::capi::draft_options_of(const packdot_draft_options* given) {
  const packdot_draft_options draft = read_optional(given, "options.draft");
  const std::string_view name = or_default(draft.source, "auto");
  const std::optional<DraftSource> source = find_draft_source(name);
  require(source.has_value(), "drafts come from auto, none, ngram or mtp, not '{:.100}'", name);
  return {source.value_or(DraftSource::Auto),
          draft.model != nullptr ? std::make_shared<Checkpoint>(draft.model->value) : nullptr,
          draft.tokens};
}

packdot_status packdot_model_load(packdot_device* device, const packdot_checkpoint* checkpoint,
                                  const packdot_model_options* options, packdot_model** model) {
  return created(model, [&] {
    const packdot_model_options given = read_optional(options, "options");
    const Checkpoint& source = deref(checkpoint, "checkpoint").value;
    return LanguageModel(
        source, deref(device, "device").value,
        {given.context, or_default(given.sequences, ModelOptions().sequences), given.batch_tokens,
         kv_options_of(given.kv),
         given.snapshot_memory == -1
             ? 0
             : or_default(given.snapshot_memory, ModelOptions().snapshot_memory),
         draft_options_of(given.draft), adapters_of(given.adapters, given.adapter_count, source)});
  });
}

packdot_status packdot_model_describe(const packdot_model* model, packdot_model_info* info) {
  return guarded([&] {
    const LanguageModel& own = deref(model, "model").value;
    const ModelConfig& config = own.config();
    write<packdot_model_info>({0, own.weight_bytes(), own.kv_bytes_per_token(), config.vocabulary,
                               own.context(), config.experts, config.chosen_experts,
                               config.sliding_window, config.recurrent_layers, own.state_bytes()},
                              info, "info");
  });
}

void packdot_model_free(packdot_model* model) { delete model; }

packdot_status packdot_sequence_new(packdot_model* model, const packdot_sequence* prefix,
                                    packdot_sequence** sequence) {
  return created(sequence, [&] {
    LanguageModel& own = deref(model, "model").value;
    return prefix != nullptr ? own.fork(prefix->value) : own.new_sequence();
  });
}

packdot_status packdot_sequence_new_adapted(packdot_model* model, const char* adapter,
                                            packdot_sequence** sequence) {
  return created(sequence, [&] {
    return deref(model, "model").value.new_sequence(text_of(adapter, "adapter"));
  });
}

packdot_status packdot_sequence_tokens(const packdot_sequence* sequence, int32_t* tokens,
                                       size_t capacity, size_t* count) {
  return guarded(
      [&] { write_all(deref(sequence, "sequence").value.tokens(), tokens, capacity, count); });
}

packdot_status packdot_sequence_truncate(packdot_sequence* sequence, int64_t length) {
  return guarded([&] { deref(sequence, "sequence").value.truncate(length); });
}

void packdot_sequence_free(packdot_sequence* sequence) { delete sequence; }

packdot_status packdot_logits(packdot_model* model, const packdot_input* inputs, size_t input_count,
                              float* logits, size_t logit_count) {
  return guarded([&] {
    LanguageModel& own = deref(model, "model").value;
    const size_t needed = input_count * own.config().vocabulary;
    check(logit_count == needed, "{} inputs give {} logits, not {}", input_count, needed,
          logit_count);
    const std::span<float> out = span_of(logits, logit_count, "logits");
    std::vector<ModelInput> all;
    for (const packdot_input& input : span_of(inputs, input_count, "inputs")) {
      all.push_back(input_of(input));
    }
    std::ranges::copy(own.logits(all), out.begin());
  });
}

packdot_status packdot_generate(packdot_model* model, const packdot_tokenizer* tokenizer,
                                packdot_input prompt, const packdot_generate_options* options,
                                packdot_generation* result) {
  static_assert(PACKDOT_STOP_STRING == static_cast<int>(StopReason::StopString));
  return guarded([&] {
    const packdot_generate_options given = read_optional(options, "options");
    if (result != nullptr) write<packdot_generation>({}, result, "result");
    auto [sampling, how] =
        answer_options(deref(tokenizer, "tokenizer").value.sampling(), choices_of(given));
    sampling.seed = given.seed;
    Sampler sampler(sampling);
    bool wanted = true;
    how.continues = given.continues;
    how.on_text = [&](std::string_view text) {
      if (!wanted || given.on_text == nullptr) return;
      wanted = given.on_text(std::string(text).c_str(), text.size(), given.user);
    };
    how.cancelled = [&] { return !wanted; };
    const ModelInput input = input_of(prompt);
    const Generation done = generate(deref(model, "model").value, *input.sequence,
                                     tokenizer_of(tokenizer), sampler, input.tokens, how);
    if (result == nullptr) return;
    write<packdot_generation>(
        {0, std::ssize(done.tokens), done.reused_tokens, done.prefill_seconds, done.decode_seconds,
         static_cast<int32_t>(done.reason), 0, done.drafted_tokens, done.accepted_tokens},
        result, "result");
  });
}
