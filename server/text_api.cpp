// The API of a language model: the way from a Call to its response.
#include <algorithm>
#include <array>
#include <variant>

#include "routes.h"
#include "support.h"

namespace packdot::server {
namespace {

constexpr std::string_view kPage =
#include "page.inc"
    ;

struct Endpoint {
  std::string_view path;
  std::variant<Call (*)(const Json&, const Service&), Value (*)(const Json&, const Service&)> read;
};

constexpr std::array<Endpoint, 7> kEndpoints = {{{"/v1/chat/completions", chat_completions},
                                                 {"/v1/completions", completions},
                                                 {"/v1/responses", responses},
                                                 {"/v1/messages", messages},
                                                 {"/v1/messages/count_tokens", count_tokens},
                                                 {"/v1/embeddings", embeddings},
                                                 {"/tokenize", tokenize}}};

std::vector<std::string_view> text_paths() {
  std::vector<std::string_view> paths(kEndpoints.size());
  std::ranges::transform(kEndpoints, paths.begin(), &Endpoint::path);
  return paths;
}

class TextApi final : public Routes {
 public:
  TextApi(Engine& engine, const ApiOptions& options)
      : Routes(options, text_paths(), kPage), service_{engine, options} {}

 private:
  class Running;

  std::unique_ptr<Responder> start(const HttpHead& head, std::string_view body,
                                   std::function<void()> wake) override;
  bool healthy() const override { return service_.engine.status().healthy; }
  std::string metrics_text() const override;
  Value model_details() const override {
    return {{"max_model_len", service_.engine.options().context}};
  }

  Service service_;
};

class TextApi::Running final : public Responder {
 public:
  Running(TextApi& api, HttpHead head, Call call)
      : api_(api),
        head_(std::move(head)),
        writer_(std::move(call.writer)),
        streams_(call.stream),
        replies_(api.service_.engine.submit(std::move(call.requests))),
        all_(replies_.size()) {}

  std::optional<Output> pull() override {
    Output output = {.type = "text/event-stream"};
    try {
      if (streams_ && !begun_) output.body = writer_->begin();
      output.more = !collect(output.body);
      if (!streams_) {
        if (output.more) return std::nullopt;
        return api_.stamped(head_, {.body = to_text(writer_->whole(all_))});
      }
      if (!output.more) output.body += writer_->end(all_);
    } catch (...) {
      const Refusal refusal = current_refusal(500);
      if (!begun_) return api_.refuse(head_, refusal);
      return Output{.body = output.body + writer_->failure(error_of(head_, refusal))};
    }
    if (!std::exchange(begun_, true)) {
      output.headers = {{"X-Accel-Buffering", "no"}};  // or nginx would hold the events back
      return api_.stamped(head_, std::move(output));
    }
    return output.body.empty() && output.more ? std::nullopt : std::optional(std::move(output));
  }

 private:
  /// Returns whether all are done.
  bool collect(std::string& events) {
    for (size_t i = 0; i < replies_.size(); ++i) {
      if (all_[i].done) continue;
      const Response next = replies_[i].take();
      all_[i].append(next);
      if (streams_ && (next.done || !next.tokens.empty()))
        events += writer_->part(i, next, all_[i]);
      if (next.done) api_.metrics().time(all_[i]);
    }
    return std::ranges::all_of(all_, &Response::done);
  }

  TextApi& api_;
  HttpHead head_;
  std::unique_ptr<Writer> writer_;
  bool streams_;
  bool begun_ = false;
  std::vector<Reply> replies_;
  std::vector<Response> all_;
};

std::unique_ptr<Responder> TextApi::start(const HttpHead& head, std::string_view body,
                                          std::function<void()> wake) {
  const Json request = parse_request(body);
  const auto& read = std::ranges::find(kEndpoints, head.path, &Endpoint::path)->read;
  if (const auto* answer = std::get_if<1>(&read))
    return ready(stamped(head, {.body = to_text((*answer)(request, service_))}));
  Service own = service_;
  own.options.model = model_named(request["model"].maybe<std::string>());
  Call call = std::get<0>(read)(request, own);
  const EngineOptions& engine = service_.engine.options();
  // A 429 would have the client try again for ever.
  check(!engine.queue || std::ssize(call.requests) <= int64_t{engine.sequences} + *engine.queue,
        "the request has {} prompts and choices, which is more than the queue holds",
        call.requests.size());
  for (Request& each : call.requests) {
    each.notify = wake;
    if (own.options.model != service_.options.model) each.adapter = own.options.model;
  }
  return std::make_unique<Running>(*this, head, std::move(call));
}

std::string TextApi::metrics_text() const {
  const EngineStatus engine = service_.engine.status();
  return metrics().text({
      {"requests_running", "Requests in the batch", engine.running},
      {"requests_waiting", "Requests in the queue", engine.waiting},
      {"cache_bytes", "The most that the cache takes", engine.cache_bytes},
      {"cache_used_bytes", "By running requests and kept prefixes", engine.cache_bytes_in_use},
      {"passes_total", "Passes through the model", engine.passes},
      {"prompt_tokens_total", "Tokens in prompts", engine.prompt_tokens},
      {"cached_tokens_total", "Of those, found in the prefix cache", engine.reused_tokens},
      {"output_tokens_total", "Tokens that were drawn", engine.output_tokens},
      {"preemptions_total", "Times that a request gave up its pages", engine.preemptions},
      {"draft_tokens_total", "Drafts that speculative decoding has verified",
       engine.drafted_tokens},
      {"draft_accepted_tokens_total", "Of those, accepted", engine.accepted_tokens},
  });
}

}  // namespace

std::unique_ptr<Handler> make_api(Engine& engine, const ApiOptions& options) {
  return std::make_unique<TextApi>(engine, options);
}

}  // namespace packdot::server
