#include "packdot/chat.h"

#include "messages.h"
#include "models.h"
#include "packdot/generate.h"
#include "packdot/prompts.h"
#include "support.h"

namespace packdot::web {
namespace {

AnswerChoices choices_of(const Json& request) {
  const auto real = [&](const char* key) { return request[key].maybe<float>(); };
  const auto whole = [&](const char* key, int least) {
    return request[key] ? std::optional(count_of(request[key], 0, least)) : std::nullopt;
  };
  AnswerChoices choices = {
      .temperature = real("temperature"),
      .top_k = whole("topK", 0),
      .top_p = real("topP"),
      .min_p = real("minP"),
      .seed = whole("seed", 0),
      .repetition_penalty = real("repetitionPenalty"),
      .presence_penalty = real("presencePenalty"),
      .frequency_penalty = real("frequencyPenalty"),
      .penalty_window = whole("penaltyWindow", -1),
      .max_tokens = whole("maxTokens", 0),
      .ignore_model = request["ignoreModelSampling"].maybe<bool>().value_or(false)};
  choices.stop = request["stop"].maybe<std::vector<std::string>>();
  return choices;
}

DraftOptions draft_of(const Json& request) {
  const std::string name = request["draft"].maybe<std::string>().value_or("auto");
  const std::optional<DraftSource> source = find_draft_source(name);
  if (!source)
    throw Error(fmt::format("drafts come from auto, none, ngram or mtp, not '{:.100}'", name));
  return {.source = *source, .tokens = count_of(request["draftTokens"], 0, 0)};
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
    Message info = model_info(device, model_.weight_bytes());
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

  void call(std::string_view method, const Json& request) override {
    if (method == "tokenize") {
      send("result", prompts_.tokenizer().encode(request["text"].text()));
    } else {
      answer(request);
    }
  }

 private:
  void answer(const Json& request) {
    auto [sampling, how] = answer_options(prompts_.sampling(), choices_of(request));
    how.on_text = [](std::string_view text) { send("text", text); };
    how.cancelled = cancelled;
    std::vector<ChatMessage> messages = parse_messages(request["messages"].dump(), "the chat");
    ChatOptions options = {.tools = read_tools(request["tools"])};
    options.enable_thinking = request["thinking"].maybe<bool>();
    const ChatTemplate& chat = prompts_.chat();
    const size_t dropped =
        request["dropTurns"].maybe<bool>().value_or(false)
            ? chat.drop_oldest_turns(messages, model_.context(), how.max_tokens, options)
            : 0;
    const ChatPrompt prompt = options.tools.empty() ? ChatPrompt{chat.encode(messages, options)}
                                                    : chat.prepare(messages, options);
    how.format = prompt.format;
    how.constraint = prompts_.grammars().compile(prompt.grammar);
    for (const Json& bias : request["logitBias"].items())
      sampling.logit_bias[bias["token"].as<int>()] = bias["bias"].as<float>();
    Sampler sampler(sampling);
    const Generation result =
        generate(model_, sequence_, prompts_.tokenizer(), sampler, prompt.tokens, how);
    Message calls = Message::array();
    for (const auto& [id, name, arguments] : result.tool_calls)
      calls.push_back({{"id", id},
                       {"type", "function"},
                       {"function", {{"name", name}, {"arguments", arguments}}}});
    send("result", {{"text", result.text},
                    {"tokens", result.tokens},
                    {"reasoning", result.reasoning},
                    {"toolCalls", calls},
                    {"reason", stop_reason_name(result.reason)},
                    {"droppedMessages", dropped},
                    {"reusedTokens", result.reused_tokens},
                    {"prefillTokens", result.prefill_tokens},
                    {"prefillSeconds", result.prefill_seconds},
                    {"decodeSteps", result.decode_steps},
                    {"decodeSeconds", result.decode_seconds},
                    {"draftedTokens", result.drafted_tokens},
                    {"acceptedTokens", result.accepted_tokens}});
  }

  Prompts prompts_;
  LanguageModel model_;
  Sequence sequence_;
};

}  // namespace

std::unique_ptr<Model> load_chat(const Json& request) {
  const ModelOptions options = {.context = count_of(request["context"], 0, 0),
                                .draft = draft_of(request)};
  const Json paths = request["paths"];
  check(static_cast<bool>(paths["model"]), "the model is missing: the list of its files is empty");
  Checkpoint checkpoint =
      Checkpoint::open(paths["model"].text(), paths["tokenizer"].maybe<std::string>().value_or(""));
  for (const Lora& lora : loras_of(request))
    checkpoint.adapters.push_back(read_adapter(lora, checkpoint));
  const Meter meter(checkpoint, "Loading the model");
  return std::make_unique<Chat>(
      checkpoint, Device::open(request["device"].maybe<std::string>().value_or("webgpu")), options);
}

}  // namespace packdot::web
