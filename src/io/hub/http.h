#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "io/hub/settings.h"
#include "packdot/error.h"

namespace packdot::hub {

/// A failure that may pass: no connection, a dropped one, HTTP 429 or 5xx.
class TransientError : public Error {
 public:
  explicit TransientError(const std::string& message, int64_t wait_seconds = 0)
      : Error(message), wait_seconds_(wait_seconds) {}

  /// What the server asked for with Retry-After or RateLimit.
  int64_t wait_seconds() const { return wait_seconds_; }

 private:
  int64_t wait_seconds_;
};

/// Calls `attempt` until it returns, pausing for longer after each TransientError and giving up at
/// the fifth.
void with_retries(const std::function<void()>& attempt);

/// Requests to the hub. The token goes to the endpoint's own scheme, host and port, and nowhere
/// else. After a 401 it is dropped, since stored logins expire and most models need none.
class Http {
 public:
  explicit Http(Settings settings);

  /// The headers, by their names in lower case. A redirect that has X-Linked-Size is not followed,
  /// since it is the hub, and not its storage, that knows such a file's hash.
  std::map<std::string, std::string> head(std::string_view path);

  /// Takes each piece of a body, with its position in the file.
  using Sink = std::function<void(uint64_t position, std::string_view bytes)>;
  /// Asks for the bytes from `first` on, but a server may send them all.
  void get(std::string_view path, uint64_t first, const Sink& sink);

  bool dropped_token() const { return dropped_token_; }
  void drop_token() { dropped_token_ = true; }

 private:
  struct Transfer;

  void perform(std::string url, Transfer& transfer);
  void send(const std::string& url, bool with_token, Transfer& transfer);
  bool at_endpoint(std::string_view url) const;

  Settings settings_;
  bool dropped_token_ = false;
  std::unique_ptr<void, void (*)(void*)> handle_;  ///< kept, so that connections are reused
};

}  // namespace packdot::hub
