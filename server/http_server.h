#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "http.h"

namespace packdot::server {

/// HTTP/1.1 on a few threads, however many connections are open.
class HttpServer {
 public:
  /// Takes the port, so that one in use is refused before a model loads. 0 asks for any. A client
  /// gets `idle` to send a head, to send a body, and to read each part of a response.
  HttpServer(const std::string& host, int port, std::chrono::seconds idle);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  bool is_loopback() const;
  std::string url() const;

  /// Returns on SIGINT, or after SIGTERM once the running responses have ended.
  void run(Handler& handler, const std::function<void()>& on_ready);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace packdot::server
