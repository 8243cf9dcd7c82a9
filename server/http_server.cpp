#include "http_server.h"

#include "http_session.h"

// clang-format off
#include <sys/resource.h>

#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
// clang-format on

#include "support.h"

namespace packdot::server {
namespace {

using Tcp = asio::ip::tcp;

constexpr int kSocketThreads = 3;
constexpr int kWorkerThreads = 4;
constexpr size_t kMostConnections = 16384;
constexpr std::chrono::milliseconds kPause{50};

/// The usual limit of 1,024, or 256 on macOS, is for programs that call select().
void raise_file_limit() {
  constexpr rlim_t kMostOnMacOs = 10240;  // whose hard limit is infinite, but cannot be asked for
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur =
      limit.rlim_max == RLIM_INFINITY ? std::max(limit.rlim_cur, kMostOnMacOs) : limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

class HttpServer::State {
 public:
  State(const std::string& host, int port, std::chrono::seconds idle) : idle_(idle) {
    try {
      const Tcp::endpoint wanted =
          *Tcp::resolver(loop_).resolve(host, std::to_string(port)).begin();
      acceptor_.open(wanted.protocol());
      acceptor_.set_option(asio::socket_base::reuse_address(true));
      acceptor_.bind(wanted);
      endpoint = acceptor_.local_endpoint();
    } catch (const boost::system::system_error& error) {
      throw Error(
          fmt::format("cannot listen on port {} of {}: {}", port, host, error.code().message()));
    }
  }

  void run(Handler& handler, const std::function<void()>& on_ready) {
    raise_file_limit();
    asio::thread_pool workers(kWorkerThreads);
    Sessions sessions = {handler, idle_, workers};
    acceptor_.listen();
    accept(sessions);

    // Signals have a loop of their own, so that the other one ends with its last session.
    asio::io_context signal_loop;
    asio::signal_set signals(signal_loop, SIGINT, SIGTERM);
    std::function<void(beast::error_code, int)> on_signal = [&](beast::error_code, int number) {
      asio::post(strand_, [&, number] { stop(sessions, number == SIGINT); });
      signals.async_wait(on_signal);
    };
    signals.async_wait(on_signal);
    on_ready();

    asio::thread_pool listener(1);
    asio::post(listener, [&] { signal_loop.run(); });
    asio::thread_pool threads(kSocketThreads);
    for (int i = 0; i < kSocketThreads; ++i) asio::post(threads, [&] { loop_.run(); });
    threads.join();
    signal_loop.stop();
    workers.join();
  }

  Tcp::endpoint endpoint;

 private:
  void accept(Sessions& sessions) {
    acceptor_.async_accept(asio::make_strand(loop_),
                           [&](beast::error_code error, Tcp::socket socket) {
                             if (!acceptor_.is_open()) return;
                             if (!error) HttpSession::start(std::move(socket), sessions);
                             accept_when_there_is_room(sessions, error.failed());
                           });
  }

  /// Until then, clients wait in the kernel's backlog.
  void accept_when_there_is_room(Sessions& sessions, bool failed) {
    const std::scoped_lock lock(sessions.mutex);
    if (!failed && sessions.open.size() < kMostConnections) return accept(sessions);
    pause_.expires_after(kPause);
    pause_.async_wait([&](beast::error_code) {
      if (acceptor_.is_open()) accept_when_there_is_room(sessions, false);
    });
  }

  void stop(Sessions& sessions, bool at_once) {
    acceptor_.close();
    std::unique_lock lock(sessions.mutex);
    const auto open = sessions.open;
    lock.unlock();
    for (const auto& [address, weak] : open) {
      if (const auto session = weak.lock()) session->stop(at_once);
    }
  }

  std::chrono::seconds idle_;
  asio::io_context loop_;
  asio::strand<asio::io_context::executor_type> strand_ = asio::make_strand(loop_);
  Tcp::acceptor acceptor_{strand_};
  asio::steady_timer pause_{strand_};
};

HttpServer::HttpServer(const std::string& host, int port, std::chrono::seconds idle)
    : state_(std::make_unique<State>(host, port, idle)) {}

HttpServer::~HttpServer() = default;

bool HttpServer::is_loopback() const { return state_->endpoint.address().is_loopback(); }

std::string HttpServer::url() const {
  const asio::ip::address address = state_->endpoint.address();
  const std::string host =
      address.is_v6() ? fmt::format("[{}]", address.to_string()) : address.to_string();
  return fmt::format("http://{}:{}", host, state_->endpoint.port());
}

void HttpServer::run(Handler& handler, const std::function<void()>& on_ready) {
  state_->run(handler, on_ready);
}

}  // namespace packdot::server
