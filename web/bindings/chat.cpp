#include "packdot/chat.h"

#include "messages.h"
#include "models.h"
#include "packdot/generate.h"
#include "packdot/prompts.h"

namespace packdot::web {
namespace {

AnswerChoices choices_of(const JsonObject& request) {
  const auto real = [&](const char* key) {
    return request.has(key) ? std::optional(static_cast<float>(request.number(key))) : std::nullopt;
  };
  const auto whole = [&](const char* key, int least) {
    return request.has(key) ? std::optional(request.count(key, {}, least)) : std::nullopt;
  };
  AnswerChoices choices = {.temperature = real("temperature"),
                           .top_k = whole("topK", 0),
                           .top_p = real("topP"),
                           .min_p = real("minP"),
                           .seed = whole("seed", 0),
                           .repetition_penalty = real("repetitionPenalty"),
                           .presence_penalty = real("presencePenalty"),
                           .frequency_penalty = real("frequencyPenalty"),
                           .penalty_window = whole("penaltyWindow", -1),
                           .max_tokens = whole("maxTokens", 0),
                           .ignore_model = request.flag("ignoreModelSampling", false)};
  if (request.has("stop")) choices.stop = request.texts("stop");
  return choices;
}

/// A model that cannot chat is refused before its weights are loaded.
Prompts with_template(const Metadata& metadata) {
  Prompts prompts(metadata);
  prompts.chat();
  return prompts;
}

class Chat final : public Model {
 public:
  Chat(const Checkpoint& checkpoint, const Device& device, const ModelOptions& options)
      : prompts_(with_template(checkpoint.metadata)),
        model_(checkpoint, device, options),
        sequence_(model_.new_sequence()) {
    device.synchronize();
    Json info = model_info(device, model_.weight_bytes());
    info["name"] = checkpoint.metadata.text("general.name").value_or("");
    const ModelConfig& config = model_.config();
    info["architecture"] = config.architecture;
    info["experts"] = config.experts;
    info["chosenExperts"] = config.chosen_experts;
    info["slidingWindow"] = config.sliding_window;
    info["recurrentLayers"] = config.recurrent_layers;
    info["context"] = model_.context();
    send("result", info);
  }

  void call(std::string_view method, const JsonObject& request) override {
    if (method == "tokenize") {
      send("result", prompts_.tokenizer().encode(request.text("text")));
    } else {
      answer(request);
    }
  }

 private:
  void answer(const JsonObject& request) {
    auto [sampling, how] = answer_options(prompts_.sampling(), choices_of(request));
    how.on_text = [](std::string_view text) { send("text", text); };
    how.cancelled = cancelled;
    std::vector<ChatMessage> messages = parse_messages(request.list("messages"), "the chat");
    ChatOptions options;
    if (request.has("thinking")) options.enable_thinking = request.flag("thinking", true);
    const ChatTemplate& chat = prompts_.chat();
    const size_t dropped =
        request.flag("dropTurns", false)
            ? chat.drop_oldest_turns(messages, model_.context(), how.max_tokens, options)
            : 0;
    Sampler sampler(sampling);
    const Generation result = generate(model_, sequence_, prompts_.tokenizer(), sampler,
                                       chat.encode(messages, options), how);
    send("result", {{"text", result.text},
                    {"tokens", result.tokens},
                    {"reason", stop_reason_name(result.reason)},
                    {"droppedMessages", dropped},
                    {"reusedTokens", result.reused_tokens},
                    {"prefillTokens", result.prefill_tokens},
                    {"prefillSeconds", result.prefill_seconds},
                    {"decodeSteps", result.decode_steps},
                    {"decodeSeconds", result.decode_seconds}});
  }

  Prompts prompts_;
  LanguageModel model_;
  Sequence sequence_;
};

}  // namespace

std::unique_ptr<Model> load_chat(const JsonObject& request) {
  const ModelOptions options = {.context = request.count("context", 0, 0)};
  const JsonObject paths = request.object("paths");
  Checkpoint checkpoint = Checkpoint::open(paths.text("model"), paths.text("tokenizer", ""));
  const Meter meter(checkpoint, "Loading the model");
  return std::make_unique<Chat>(checkpoint, Device::open(request.text("device", "webgpu")),
                                options);
}

}  // namespace packdot::web
