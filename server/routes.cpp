#include "routes.h"

#include <fmt/chrono.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "support.h"

namespace packdot::server {
namespace {

/// The page loads nothing from elsewhere, and no other page may frame it.
constexpr const char* kPagePolicy =
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; frame-ancestors 'none'";

constexpr std::string_view kModels = "/v1/models";
constexpr auto kPages = std::to_array<std::string_view>({"/", "/health", "/metrics", kModels});

class Ready final : public Responder {
 public:
  explicit Ready(Output output) : output_(std::move(output)) {}
  std::optional<Output> pull() override { return std::move(output_); }

 private:
  Output output_;
};

}  // namespace

std::unique_ptr<Responder> ready(Output output) {
  return std::make_unique<Ready>(std::move(output));
}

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

Routes::Routes(ApiOptions options, std::vector<std::string_view> endpoints, std::string_view home)
    : options_(std::move(options)), endpoints_(std::move(endpoints)), home_(home) {}

Output Routes::refuse(const HttpHead& head, const Refusal& refusal) {
  Output output = {.status = refusal.status, .body = to_text(error_of(head, refusal))};
  if (refusal.status == 429) output.headers = {{"Retry-After", "1"}};
  return stamped(head, std::move(output));
}

Output Routes::stamped(const HttpHead& head, Output output) {
  const bool known =
      std::ranges::count(endpoints_, head.path) > 0 || std::ranges::count(kPages, head.path) > 0;
  metrics_.count(known ? head.path : "other", output.status);
  output.headers.insert(output.headers.end(),
                        {{"Cache-Control", "no-store"}, {"X-Content-Type-Options", "nosniff"}});
  if (options_.access.is_shared_with(head))
    output.headers.emplace_back("Access-Control-Allow-Origin", head.origin.value_or(""));
  return output;
}

std::optional<Output> Routes::screen(const HttpHead& head) {
  try {
    const Access& access = options_.access;
    access.check_sender(head);
    if (head.method == "OPTIONS") {
      // The wildcard leaves Authorization out.
      return stamped(head, {.headers = {{"Access-Control-Allow-Headers", "*, Authorization"}}});
    }
    if (head.path != "/" && head.path != "/health") access.check_key(head);
    if (std::ranges::count(endpoints_, head.path) == 0) return stamped(head, page(head));
    if (head.method != "POST") throw Refusal(405, fmt::format("{} takes only POST", head.path));
    return std::nullopt;
  } catch (...) {
    return refuse(head, current_refusal(400));
  }
}

Output Routes::page(const HttpHead& head) const {
  const std::string& path = head.path;
  const bool one_model = path.starts_with(fmt::format("{}/", kModels));
  if ((!one_model && std::ranges::count(kPages, path) == 0) || (path == "/" && home_.empty()))
    throw Refusal(404, fmt::format("there is nothing at {:.100}", path));
  if (head.method != "GET" && head.method != "HEAD")
    throw Refusal(405, fmt::format("{:.100} takes only GET", path));
  if (path == "/") {
    return {.type = "text/html; charset=utf-8",
            .body = std::string(home_),
            .headers = {{"Content-Security-Policy", kPagePolicy}}};
  }
  if (path == "/metrics") return {.type = "text/plain; version=0.0.4", .body = metrics_text()};
  if (path == "/health") {
    if (!healthy()) throw Refusal(503, "the device has failed");
    return {.body = R"({"status":"ok"})"};
  }
  if (one_model) {
    std::string name = path.substr(kModels.size() + 1);
    for (size_t at = 0; (at = name.find("%2F")) != std::string::npos;) name.replace(at, 3, 1, '/');
    return {.body = to_text(model(model_named(name)))};
  }
  Value models = Value::array({model(options_.model)});
  for (const std::string& adapter : options_.adapters) models.push_back(model(adapter));
  return {.body = to_text({{"object", "list"},
                           {"data", models},
                           {"has_more", false},
                           {"first_id", options_.model},
                           {"last_id", models.back()["id"]}})};
}

/// With the fields of both APIs.
Value Routes::model(const std::string& name) const {
  Value model = {{"id", name},
                 {"object", "model"},
                 {"created", started_},
                 {"owned_by", "packdot"},
                 {"type", "model"},
                 {"display_name", name},
                 {"created_at", fmt::format("{:%FT%TZ}", fmt::gmtime(started_))}};
  if (name != options_.model) model["parent"] = options_.model;
  model.update(model_details());
  return model;
}

std::string Routes::model_named(const std::optional<std::string>& name) const {
  if (name && std::ranges::count(options_.adapters, *name) > 0) return *name;
  // A mistyped adapter must not get the base in silence.
  const bool lenient = options_.adapters.empty() && (!name || !options_.only_model);
  if (lenient || name == options_.model) return options_.model;
  const std::string all =
      fmt::format("{}{}{}", options_.model, options_.adapters.empty() ? "" : ", ",
                  fmt::join(options_.adapters, ", "));
  if (!name) throw Refusal(400, fmt::format("model is missing, and must be one of {}", all));
  throw Refusal(404, fmt::format("there is no model {:.100}, only {}", *name, all),
                "model_not_found");
}

Json Routes::parse_request(std::string_view body) const {
  Json request(body, "the request");
  check(request.is(Json::Kind::Object), "the request must be a JSON object");
  model_named(request["model"].maybe<std::string>());
  return request;
}

std::unique_ptr<Responder> Routes::respond(const HttpHead& head, std::string_view body,
                                           std::function<void()> wake) {
  const WarningScope quiet([](std::string_view) {});  // they could quote a request
  try {
    return start(head, body, std::move(wake));
  } catch (...) {
    return ready(refuse(head, current_refusal(400)));
  }
}

}  // namespace packdot::server
