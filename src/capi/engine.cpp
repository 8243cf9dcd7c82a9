// The engine and its replies.
#include "packdot/engine.h"

#include <vector>

#include "capi/handles.h"

using namespace packdot;
using namespace packdot::capi;

struct packdot_engine {
  Engine value;
};

struct packdot_reply {
  Reply value;
  // What the latest packdot_response points into.
  Response taken;
  std::vector<packdot_tool_call> calls;
  std::vector<packdot_token_logprob> logprobs;
};

namespace {

Question question_of(const packdot_request& given, const Prompts& prompts) {
  const packdot_generate_options generate = read_optional(given.generate, "generate");
  require(generate.on_text == nullptr, "a request has no on_text: take its text from the reply");
  const Json json(given.json != nullptr ? given.json : "{}", "the request's JSON");
  const ChatOptions chat = read_chat_options(json);
  Question question;
  if (json["messages"]) {
    require(given.count == 0, "a request has either tokens or messages");
    question = chat_question(prompts, read_messages(json["messages"]), chat, choices_of(generate));
  } else {
    require(chat.tools.empty(), "tools need messages");
    const auto tokens = span_of(given.tokens, given.count, "tokens");
    const auto [sampling, generation] = answer_options(prompts.sampling(), choices_of(generate));
    question = {{tokens.begin(), tokens.end()}, sampling, generation};
    question.generation.constraint = prompts.grammars().compile(chat.grammar);
  }
  question.sampling.seed = generate.seed;
  question.generation.continues = generate.continues;
  return question;
}

Request request_of(const packdot_request& given, const Prompts& prompts) {
  Request request = {question_of(given, prompts)};
  for (const packdot_logit_bias& bias : span_of(given.biases, given.bias_count, "biases"))
    request.sampling.logit_bias[bias.token] = bias.offset;
  const auto allowed = span_of(given.allowed, given.allowed_count, "allowed");
  request.generation.allowed.assign(allowed.begin(), allowed.end());
  request.generation.ignore_end = given.ignore_end;
  if (given.logprobs || given.score_from != 0) request.logprobs = given.alternatives;
  if (given.score_from != 0) {
    request.score_from = given.score_from;
    if (given.generate == nullptr) request.generation.max_tokens = 0;
  }
  static_assert(PACKDOT_POOL_MEAN == static_cast<int>(Pooling::Mean));
  require(given.pooling >= 0 && given.pooling <= PACKDOT_POOL_MEAN, "there is no pooling {}",
          given.pooling);
  request.pooling = static_cast<Pooling>(given.pooling);
  request.adapter = or_default(given.adapter, "");
  if (given.notify != nullptr)
    request.notify = [notify = given.notify, user = given.user] { notify(user); };
  return request;
}

}  // namespace

packdot_status packdot_engine_new(packdot_device* device, const packdot_checkpoint* checkpoint,
                                  const packdot_engine_options* options, packdot_engine** engine) {
  return created(engine, [&] {
    const packdot_engine_options given = read_optional(options, "options");
    EngineOptions own = {given.context,           given.sequences,   given.batch_tokens,
                         kv_options_of(given.kv), given.cache_bytes, !given.no_prefix_cache};
    own.draft = draft_options_of(given.draft);
    if (given.queue != 0) own.queue = given.queue == -1 ? 0 : given.queue;
    const Checkpoint& source = deref(checkpoint, "checkpoint").value;
    own.adapters = adapters_of(given.adapters, given.adapter_count, source);
    return Engine(source, deref(device, "device").value, own);
  });
}

packdot_status packdot_engine_describe(const packdot_engine* engine, packdot_engine_info* info) {
  return guarded([&] {
    const Engine& own = deref(engine, "engine").value;
    const EngineStatus status = own.status();
    write<packdot_engine_info>({0, status.cache_bytes, status.cache_bytes_in_use, status.running,
                                status.waiting, own.options().context, own.options().sequences,
                                status.drafted_tokens, status.accepted_tokens},
                               info, "info");
  });
}

void packdot_engine_free(packdot_engine* engine) { delete engine; }

packdot_status packdot_submit(packdot_engine* engine, const packdot_request* request,
                              packdot_reply** reply) {
  return created(reply, [&] {
    Engine& own = deref(engine, "engine").value;
    try {
      return own.submit(request_of(read(request, "request"), own.prompts()));
    } catch (const QueueFull& error) {
      throw Misuse(PACKDOT_QUEUE_FULL, error.what());
    }
  });
}

packdot_status packdot_reply_take(packdot_reply* reply, double seconds,
                                  packdot_response* response) {
  return guarded([&] {
    auto& [own, taken, calls, logprobs] = deref(reply, "reply");
    write<packdot_response>({}, response, "response");
    constexpr double kForEver = 1e9;
    own.wait(seconds >= 0 && seconds < kForEver
                 ? std::optional(std::chrono::nanoseconds(static_cast<int64_t>(seconds * 1e9)))
                 : std::nullopt);
    taken = own.take();
    calls.clear();
    for (const ToolCall& call : taken.tool_calls)
      calls.push_back({call.id.c_str(), call.name.c_str(), call.arguments.c_str()});
    logprobs.clear();
    for (const auto* list : {&taken.prompt_logprobs, &taken.logprobs}) {
      for (const ScoredToken& scored : *list) {
        logprobs.push_back({scored.token, scored.logprob});
        for (const auto& [token, logprob] : scored.alternatives)
          logprobs.push_back({token, logprob});
      }
    }
    write<packdot_response>(
        {0, taken.text.c_str(), taken.text.size(), taken.reasoning.c_str(), taken.reasoning.size(),
         calls.data(), calls.size(), taken.tokens.data(), taken.tokens.size(), logprobs.data(),
         taken.prompt_logprobs.size() + taken.logprobs.size(), taken.embedding.data(),
         taken.embedding.size(), taken.reused_tokens, static_cast<int32_t>(taken.reason),
         taken.done},
        response, "response");
  });
}

packdot_status packdot_reply_cancel(packdot_reply* reply) {
  return guarded([&] { deref(reply, "reply").value.cancel(); });
}

void packdot_reply_free(packdot_reply* reply) { delete reply; }
