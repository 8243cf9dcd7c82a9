#pragma once

#include <utility>  // Boost 1.74 needs it first

// clang-format off
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/beast/core.hpp>
#include <boost/beast/http.hpp>
// clang-format on

#include <atomic>
#include <map>
#include <mutex>

#include "http.h"

namespace packdot::server {

namespace asio = boost::asio;
namespace beast = boost::beast;

class HttpSession;

/// What the sessions of a server share.
struct Sessions {
  Handler& handler;
  std::chrono::seconds idle;
  asio::thread_pool& workers;          ///< for Handler::respond
  std::atomic<size_t> body_bytes = 0;  ///< of the large requests that are being read or parsed
  std::mutex mutex;
  std::map<const HttpSession*, std::weak_ptr<HttpSession>> open;
};

/// One connection. All of it runs on the socket's strand.
class HttpSession : public std::enable_shared_from_this<HttpSession> {
 public:
  static void start(asio::ip::tcp::socket socket, Sessions& sessions);

  HttpSession(asio::ip::tcp::socket socket, Sessions& sessions)
      : sessions_(sessions), stream_(std::move(socket)) {}
  HttpSession(const HttpSession&) = delete;
  HttpSession& operator=(const HttpSession&) = delete;
  ~HttpSession();

  /// Any thread may call it. Unless it is `at_once`, a request that has begun is still answered.
  void stop(bool at_once);

 private:
  /// A completion handler that keeps the session alive.
  auto then(void (HttpSession::*next)(beast::error_code));

  void read_head();
  void on_head(beast::error_code error);
  void read_body(beast::error_code error);
  void on_body(beast::error_code error);
  void on_failed_read(beast::error_code error);
  void release_body();

  void start_responding(std::unique_ptr<Responder> responder);
  void on_readable(beast::error_code error);
  void pump();
  void write(const Output& output);
  void on_written(beast::error_code error);
  /// Closing with unread input would reset the connection, and lose the response.
  void linger(beast::error_code error);
  void close();

  Sessions& sessions_;
  beast::tcp_stream stream_;
  beast::flat_buffer buffer_;
  std::optional<beast::http::request_parser<beast::http::string_body>> parser_;
  HttpHead head_;
  size_t body_bytes_ = 0;  ///< its share of Sessions::body_bytes
  bool chunks_ = true;     ///< the client knows chunked responses
  bool keep_alive_ = false;
  bool awaits_request_ = false;
  bool stopping_ = false;

  std::unique_ptr<Responder> responder_;
  /// While there is a responder, the session and the server's loop must outlast a quiet socket.
  std::shared_ptr<HttpSession> self_;
  std::optional<asio::any_io_executor> work_;
  std::string outgoing_;
  bool writing_ = false;
  bool streaming_ = false;
};

}  // namespace packdot::server
