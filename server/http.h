// What the HTTP server and the APIs behind it know of each other.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "packdot/error.h"

namespace packdot::server {

inline constexpr size_t kMostBodyBytes = 16 << 20;

struct HttpHead {
  std::string method;
  std::string path;  ///< without the query
  std::string host;
  std::optional<std::string> origin;
  std::string key;         ///< from Authorization or X-Api-Key
  bool anthropic = false;  ///< it has that API's version header
  std::string content_type;
};

/// A whole response, or a part of a streamed one, whose first part gives the head.
struct Output {
  int status = 200;
  std::string_view type = "application/json";
  std::string body;
  bool more = false;
  std::vector<std::pair<std::string, std::string>> headers;
};

/// A refusal with another status than 400, or with a code that clients act on.
struct Refusal : Error {
  Refusal(int status, const std::string& message, std::string_view code = {})
      : Error(message), status(status), code(code) {}

  int status;
  std::string_view code;
};

/// A response in the making. It is asked only when the client has read the last part, so a slow
/// reader needs no queue. Destroying it cancels the work.
class Responder {
 public:
  virtual ~Responder() = default;

  /// Never waits or throws. After nothing, ask again when woken.
  virtual std::optional<Output> pull() = 0;
};

/// Any thread may call it.
class Handler {
 public:
  virtual ~Handler() = default;

  /// Answers, or refuses, what needs no body. It is quick.
  virtual std::optional<Output> screen(const HttpHead& head) = 0;
  /// May take long. Any thread may call `wake`, for as long as the responder lives.
  virtual std::unique_ptr<Responder> respond(const HttpHead& head, std::string_view body,
                                             std::function<void()> wake) = 0;
  virtual Output refuse(const HttpHead& head, const Refusal& refusal) = 0;
};

}  // namespace packdot::server
