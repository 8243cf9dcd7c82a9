#include "http_session.h"

#include <sys/socket.h>

#include <boost/asio/write.hpp>

#include "support.h"

namespace packdot::server {
namespace {

namespace http = beast::http;

constexpr uint32_t kMostHeadBytes = 32 << 10;
/// Bodies above the first size share the second, so that small requests never wait for them.
constexpr size_t kSmallBodyBytes = 64 << 10;
constexpr size_t kMostBytesInBodies = 512 << 20;
constexpr std::chrono::seconds kLinger{2};
constexpr std::string_view kContinue = "HTTP/1.1 100 Continue\r\n\r\n";

HttpHead head_of(const http::request_header<>& request) {
  const std::string target(request.target());
  HttpHead head = {.method = std::string(request.method_string()),
                   .path = target.substr(0, target.find('?')),
                   .host = std::string(request[http::field::host]),
                   .key = std::string(request["x-api-key"]),
                   .anthropic = request.count("anthropic-version") > 0,
                   .content_type = std::string(request[http::field::content_type])};
  if (request.count(http::field::origin) > 0)
    head.origin = std::string(request[http::field::origin]);
  const std::string authorization(request[http::field::authorization]);
  constexpr std::string_view kBearer = "bearer ";
  if (lower_case(authorization).starts_with(kBearer))
    head.key = authorization.substr(kBearer.size());
  return head;
}

}  // namespace

auto HttpSession::then(void (HttpSession::*next)(beast::error_code)) {
  return [self = shared_from_this(), next](beast::error_code error, size_t /*bytes*/ = 0) {
    ((*self).*next)(error);
  };
}

void HttpSession::start(asio::ip::tcp::socket socket, Sessions& sessions) {
  beast::error_code ignored;
  socket.set_option(asio::ip::tcp::no_delay(true), ignored);
  const auto session = std::make_shared<HttpSession>(std::move(socket), sessions);
  {
    const std::scoped_lock lock(sessions.mutex);
    sessions.open.emplace(session.get(), session);
  }
  asio::post(session->stream_.get_executor(), [session] { session->read_head(); });
}

HttpSession::~HttpSession() {
  release_body();
  const std::scoped_lock lock(sessions_.mutex);
  sessions_.open.erase(this);
}

void HttpSession::stop(bool at_once) {
  asio::post(stream_.get_executor(), [self = shared_from_this(), at_once] {
    self->stopping_ = true;
    if (at_once || self->awaits_request_) self->close();
  });
}

void HttpSession::read_head() {
  head_ = {};
  keep_alive_ = false;
  awaits_request_ = true;
  parser_.emplace();
  parser_->header_limit(kMostHeadBytes);
  parser_->body_limit(kMostBodyBytes);
  stream_.expires_after(sessions_.idle);
  http::async_read_header(stream_, buffer_, *parser_, then(&HttpSession::on_head));
}

void HttpSession::on_head(beast::error_code error) {
  awaits_request_ = false;
  const auto& request = parser_->get();
  head_ = head_of(request);
  if (error) return on_failed_read(error);
  // Boost 1.74 loses its own verdict on a length that comes with the head.
  const size_t bytes = parser_->chunked() ? kMostBodyBytes : parser_->content_length().value_or(0);
  if (bytes > kMostBodyBytes) return on_failed_read(http::error::body_limit);
  chunks_ = request.version() >= 11;
  keep_alive_ = parser_->is_done() && request.keep_alive();
  if (const std::optional<Output> output = sessions_.handler.screen(head_)) return write(*output);

  body_bytes_ = bytes > kSmallBodyBytes ? bytes : 0;
  if ((sessions_.body_bytes += body_bytes_) > kMostBytesInBodies && body_bytes_ > 0) {
    release_body();
    return write(sessions_.handler.refuse(head_, {429, "too many large requests are arriving"}));
  }
  stream_.expires_after(sessions_.idle);
  if (!beast::iequals(request[http::field::expect], "100-continue")) return read_body({});
  asio::async_write(stream_, asio::buffer(kContinue.data(), kContinue.size()),
                    then(&HttpSession::read_body));
}

void HttpSession::read_body(beast::error_code error) {
  if (error) return close();
  buffer_.reserve(std::min(body_bytes_, kSmallBodyBytes));  // it reads only what fits
  http::async_read(stream_, buffer_, *parser_, then(&HttpSession::on_body));
}

void HttpSession::on_failed_read(beast::error_code error) {
  release_body();
  keep_alive_ = false;
  const bool malformed = error.category() == make_error_code(http::error::bad_method).category() &&
                         error != http::error::end_of_stream &&
                         error != http::error::partial_message;
  if (!malformed) return close();
  write(sessions_.handler.refuse(
      head_,
      error == http::error::body_limit
          ? Refusal(413, fmt::format("the request has more than {} MiB", kMostBodyBytes >> 20))
          : Refusal(error == http::error::header_limit ? 431 : 400,
                    "the request is not valid HTTP: " + error.message())));
}

void HttpSession::release_body() { sessions_.body_bytes -= std::exchange(body_bytes_, 0); }

void HttpSession::on_body(beast::error_code error) {
  if (error) return on_failed_read(error);
  keep_alive_ = parser_->get().keep_alive();
  self_ = shared_from_this();
  work_ = asio::prefer(stream_.get_executor(), asio::execution::outstanding_work.tracked);
  // The engine's thread must never hold the last reference, since it calls this under a lock.
  auto wake = [strand = stream_.get_executor(), weak = weak_from_this()] {
    asio::post(strand, [weak] {
      if (const auto self = weak.lock()) self->pump();
    });
  };
  asio::post(sessions_.workers, [self = self_, work = *work_, head = head_,
                                 body = std::move(parser_->get().body()), wake]() mutable {
    auto responder = self->sessions_.handler.respond(head, body, wake);
    asio::post(work, [self = std::move(self), responder = std::move(responder)]() mutable {
      self->start_responding(std::move(responder));
    });
  });
}

void HttpSession::start_responding(std::unique_ptr<Responder> responder) {
  release_body();
  if (!stream_.socket().is_open()) return;
  responder_ = std::move(responder);
  stream_.socket().async_wait(asio::socket_base::wait_read, then(&HttpSession::on_readable));
  pump();
}

/// A socket that is readable and has nothing to read was closed by the client.
void HttpSession::on_readable(beast::error_code error) {
  if (error || !responder_) return;
  char next = 0;
  const ssize_t read = recv(stream_.socket().native_handle(), &next, 1, MSG_PEEK | MSG_DONTWAIT);
  if (read < 0 && errno == EAGAIN)
    return stream_.socket().async_wait(asio::socket_base::wait_read,
                                       then(&HttpSession::on_readable));
  if (read <= 0) close();
}

void HttpSession::pump() {
  if (!responder_ || writing_) return;
  if (const std::optional<Output> output = responder_->pull()) write(*output);
}

void HttpSession::write(const Output& output) {
  const bool in_parts = streaming_ || output.more;
  outgoing_.clear();
  if (!streaming_) {
    keep_alive_ = keep_alive_ && !stopping_ && (chunks_ || !in_parts);
    outgoing_ =
        fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\nConnection: {}\r\n", output.status,
                    std::string(http::obsolete_reason(http::int_to_status(output.status))),
                    output.type, keep_alive_ ? "keep-alive" : "close");
    for (const auto& [name, value] : output.headers)
      outgoing_ += fmt::format("{}: {}\r\n", name, value);
    if (!in_parts) outgoing_ += fmt::format("Content-Length: {}\r\n", output.body.size());
    outgoing_ += in_parts && chunks_ ? "Transfer-Encoding: chunked\r\n\r\n" : "\r\n";
  }
  if (in_parts && chunks_) {
    if (!output.body.empty())
      outgoing_ += fmt::format("{:x}\r\n{}\r\n", output.body.size(), output.body);
    if (!output.more) outgoing_ += "0\r\n\r\n";
  } else if (head_.method != "HEAD") {
    outgoing_ += output.body;
  }
  streaming_ = output.more;
  if (!streaming_) responder_.reset();
  writing_ = true;
  stream_.expires_after(sessions_.idle);
  asio::async_write(stream_, asio::buffer(outgoing_), then(&HttpSession::on_written));
}

void HttpSession::on_written(beast::error_code error) {
  writing_ = false;
  if (error) return close();
  if (streaming_) return pump();
  outgoing_ = {};
  outgoing_.shrink_to_fit();
  self_.reset();
  work_.reset();
  stream_.socket().cancel(error);  // the wait for the client to leave
  if (keep_alive_ && !stopping_) return read_head();
  stream_.socket().shutdown(asio::socket_base::shutdown_send, error);
  stream_.expires_after(kLinger);
  linger(error);
}

void HttpSession::linger(beast::error_code error) {
  if (error) return close();
  buffer_.clear();
  stream_.async_read_some(buffer_.prepare(kSmallBodyBytes), then(&HttpSession::linger));
}

void HttpSession::close() {
  stream_.close();
  responder_.reset();
  self_.reset();
  work_.reset();
}

}  // namespace packdot::server
