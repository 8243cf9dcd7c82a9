#include "packdot/chat.h"

#include "messages.h"
#include "models.h"
#include "packdot/generate.h"

namespace packdot::web {
namespace {

SamplingOptions sampling_of(const Fields& request) {
  const SamplingOptions usual;
  return {.temperature = static_cast<float>(request.number("temperature", usual.temperature)),
          .top_k = static_cast<int>(request.count("topK", usual.top_k, 0)),
          .top_p = static_cast<float>(request.number("topP", usual.top_p)),
          .min_p = static_cast<float>(request.number("minP", usual.min_p)),
          .seed = static_cast<uint64_t>(request.count("seed", {}, 0))};
}

class Chat final : public Model {
 public:
  Chat(const Checkpoint& checkpoint, const Device& device, const ModelOptions& options)
      : tokenizer_(checkpoint.metadata),
        template_(checkpoint.metadata, tokenizer_),
        model_(checkpoint, device, options),
        sequence_(model_.new_sequence()) {
    device.synchronize();
    Json info = model_info(device, model_.weight_bytes());
    info["name"] = checkpoint.metadata.text("general.name").value_or("");
    info["architecture"] = model_.config().architecture;
    info["context"] = model_.context();
    send("result", info);
  }

  void call(std::string_view method, const Fields& request) override {
    if (method == "tokenize") {
      send("result", tokenizer_.encode(request.text("text")));
    } else {
      answer(request);
    }
  }

 private:
  std::vector<Token> prompt_of(const Fields& request) const {
    std::vector<ChatMessage> messages;
    for (const Json& message : request.list("messages")) {
      messages.push_back({Fields(message).text("role"), Fields(message).text("content")});
    }
    ChatOptions options;
    if (request.find("thinking")) options.enable_thinking = request.flag("thinking", true);
    return template_.encode(messages, options);
  }

  void answer(const Fields& request) {
    Sampler sampler(sampling_of(request));
    const Generation result =
        generate(model_, sequence_, tokenizer_, sampler, prompt_of(request),
                 {.max_tokens = request.count("maxTokens", INT32_MAX, 0),
                  .on_text = [](std::string_view text) { send("text", text); },
                  .cancelled = cancelled});
    send("result", {{"text", result.text},
                    {"tokens", result.tokens},
                    {"reason", stop_reason_name(result.reason)},
                    {"reusedTokens", result.reused_tokens},
                    {"prefillTokens", result.prefill_tokens},
                    {"prefillSeconds", result.prefill_seconds},
                    {"decodeSteps", result.decode_steps},
                    {"decodeSeconds", result.decode_seconds}});
  }

  Tokenizer tokenizer_;
  ChatTemplate template_;
  LanguageModel model_;
  Sequence sequence_;
};

}  // namespace

std::unique_ptr<Model> load_chat(const Fields& request) {
  const ModelOptions options = {.context = static_cast<int>(request.count("context", 0, 0))};
  Checkpoint checkpoint = Checkpoint::open(request.object("paths").text("model"));
  const Meter meter(checkpoint, "Loading the model");
  return std::make_unique<Chat>(checkpoint, Device::open(request.text("device", "webgpu")),
                                options);
}

}  // namespace packdot::web
