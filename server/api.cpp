// Routes, errors, and the way from a Call to its response.
#include "api.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <array>
#include <variant>

#include "call.h"
#include "metrics.h"
#include "support.h"

namespace packdot::server {
namespace {

constexpr std::string_view kPage =
#include "page.inc"
    ;
/// The page loads nothing from elsewhere, and no other page may frame it.
constexpr const char* kPagePolicy =
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; frame-ancestors 'none'";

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
constexpr std::string_view kModels = "/v1/models";
constexpr auto kPages = std::to_array<std::string_view>({"/", "/health", "/metrics", kModels});

const Endpoint* endpoint_at(std::string_view path) {
  for (const Endpoint& endpoint : kEndpoints) {
    if (endpoint.path == path) return &endpoint;
  }
  return nullptr;
}

/// `status` is that of an Error with none of its own.
Refusal current_refusal(int status) {
  try {
    throw;
  } catch (const Refusal& refusal) {
    return refusal;
  } catch (const QueueFull& error) {
    return {429, error.what(), "queue_full"};
  } catch (const OutOfMemory& error) {
    return {503, error.what()};
  } catch (const Error& error) {
    return {status, error.what()};
  } catch (const std::exception& error) {
    return {500, error.what()};
  }
}

Value error_of(const HttpHead& head, const Refusal& refusal) {
  const int status = refusal.status;
  const bool anthropic = head.anthropic || head.path.starts_with("/v1/messages");
  const char* const type = status == 401                ? "authentication_error"
                           : status == 403              ? "permission_error"
                           : status == 404              ? "not_found_error"
                           : status == 413 && anthropic ? "request_too_large"
                           : status == 429              ? "rate_limit_error"
                           : status < 500               ? "invalid_request_error"
                           : anthropic                  ? "api_error"
                                                        : "server_error";
  Value error = {{"type", type}, {"message", refusal.what()}};
  if (anthropic) return {{"type", "error"}, {"error", error}};
  error.update(
      {{"param", nullptr}, {"code", refusal.code.empty() ? Value() : Value(refusal.code)}});
  return {{"error", error}};
}

class Api final : public Handler {
 public:
  Api(Engine& engine, ApiOptions options) : service_{engine, std::move(options)} {}

  std::optional<Output> screen(const HttpHead& head) override;
  std::unique_ptr<Responder> respond(const HttpHead& head, std::string_view body,
                                     std::function<void()> wake) override;
  Output refuse(const HttpHead& head, const Refusal& refusal) override {
    Output output = {.status = refusal.status, .body = to_text(error_of(head, refusal))};
    if (refusal.status == 429) output.headers = {{"Retry-After", "1"}};
    return stamped(head, std::move(output));
  }

 private:
  class Ready;
  class Running;

  /// Every response's first part goes through here.
  Output stamped(const HttpHead& head, Output output);
  Output page(const HttpHead& head) const;
  Value model() const;
  void check_model(const std::optional<std::string>& name) const;

  Service service_;
  Metrics metrics_;
  int64_t started_ = seconds_now();
};

class Api::Ready final : public Responder {
 public:
  explicit Ready(Output output) : output_(std::move(output)) {}
  std::optional<Output> pull() override { return std::move(output_); }

 private:
  Output output_;
};

class Api::Running final : public Responder {
 public:
  Running(Api& api, HttpHead head, Call call)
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
      if (next.done) api_.metrics_.time(all_[i]);
    }
    return std::ranges::all_of(all_, &Response::done);
  }

  Api& api_;
  HttpHead head_;
  std::unique_ptr<Writer> writer_;
  bool streams_;
  bool begun_ = false;
  std::vector<Reply> replies_;
  std::vector<Response> all_;
};

Output Api::stamped(const HttpHead& head, Output output) {
  const bool known = endpoint_at(head.path) != nullptr || std::ranges::count(kPages, head.path) > 0;
  metrics_.count(known ? head.path : "other", output.status);
  output.headers.insert(output.headers.end(),
                        {{"Cache-Control", "no-store"}, {"X-Content-Type-Options", "nosniff"}});
  if (service_.options.access.is_shared_with(head))
    output.headers.emplace_back("Access-Control-Allow-Origin", head.origin.value_or(""));
  return output;
}

std::optional<Output> Api::screen(const HttpHead& head) {
  try {
    const Access& access = service_.options.access;
    access.check_sender(head);
    if (head.method == "OPTIONS") {
      // The wildcard leaves Authorization out.
      return stamped(head, {.headers = {{"Access-Control-Allow-Headers", "*, Authorization"}}});
    }
    if (head.path != "/" && head.path != "/health") access.check_key(head);
    if (endpoint_at(head.path) == nullptr) return stamped(head, page(head));
    if (head.method != "POST") throw Refusal(405, fmt::format("{} takes only POST", head.path));
    return std::nullopt;
  } catch (...) {
    return refuse(head, current_refusal(400));
  }
}

Output Api::page(const HttpHead& head) const {
  const std::string& path = head.path;
  const bool one_model = path.starts_with(fmt::format("{}/", kModels));
  if (!one_model && std::ranges::count(kPages, path) == 0)
    throw Refusal(404, fmt::format("there is nothing at {:.100}", path));
  if (head.method != "GET" && head.method != "HEAD")
    throw Refusal(405, fmt::format("{:.100} takes only GET", path));
  if (path == "/") {
    return {.type = "text/html; charset=utf-8",
            .body = std::string(kPage),
            .headers = {{"Content-Security-Policy", kPagePolicy}}};
  }
  if (path == "/metrics")
    return {.type = "text/plain; version=0.0.4", .body = metrics_.text(service_.engine.status())};
  if (path == "/health") {
    if (!service_.engine.status().healthy) throw Refusal(503, "the device has failed");
    return {.body = R"({"status":"ok"})"};
  }
  if (one_model) {
    std::string name = path.substr(kModels.size() + 1);
    for (size_t at = 0; (at = name.find("%2F")) != std::string::npos;) name.replace(at, 3, 1, '/');
    check_model(name);
    return {.body = to_text(model())};
  }
  const std::string& name = service_.options.model;
  return {.body = to_text({{"object", "list"},
                           {"data", Value::array({model()})},
                           {"has_more", false},
                           {"first_id", name},
                           {"last_id", name}})};
}

/// With the fields of both APIs.
Value Api::model() const {
  const std::string& name = service_.options.model;
  return {{"id", name},
          {"object", "model"},
          {"created", started_},
          {"owned_by", "packdot"},
          {"type", "model"},
          {"display_name", name},
          {"created_at", fmt::format("{:%FT%TZ}", fmt::gmtime(started_))},
          {"max_model_len", service_.engine.options().context}};
}

void Api::check_model(const std::optional<std::string>& name) const {
  const ApiOptions& options = service_.options;
  if (!options.only_model || !name || name == options.model) return;
  throw Refusal(404, fmt::format("there is no model {:.100}, only {}", *name, options.model),
                "model_not_found");
}

std::unique_ptr<Responder> Api::respond(const HttpHead& head, std::string_view body,
                                        std::function<void()> wake) {
  const WarningScope quiet([](std::string_view) {});  // they could quote a request
  try {
    const Json request(body, "the request");
    check(request.is(Json::Kind::Object), "the request must be a JSON object");
    check_model(request["model"].maybe<std::string>());
    const auto& read = endpoint_at(head.path)->read;
    if (const auto* answer = std::get_if<1>(&read))
      return std::make_unique<Ready>(
          stamped(head, {.body = to_text((*answer)(request, service_))}));
    Call call = std::get<0>(read)(request, service_);
    const EngineOptions& engine = service_.engine.options();
    // A 429 would have the client try again for ever.
    check(!engine.queue || std::ssize(call.requests) <= int64_t{engine.sequences} + *engine.queue,
          "the request has {} prompts and choices, which is more than the queue holds",
          call.requests.size());
    for (Request& each : call.requests) each.notify = wake;
    return std::make_unique<Running>(*this, head, std::move(call));
  } catch (...) {
    return std::make_unique<Ready>(refuse(head, current_refusal(400)));
  }
}

}  // namespace

std::unique_ptr<Handler> make_api(Engine& engine, ApiOptions options) {
  return std::make_unique<Api>(engine, std::move(options));
}

}  // namespace packdot::server
