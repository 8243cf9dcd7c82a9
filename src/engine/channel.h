#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>

#include "packdot/engine.h"

namespace packdot {

/// Carries a response from the engine's thread to a Reply. The sender never waits for the reader.
class Channel {
 public:
  explicit Channel(std::function<void()> notify) : notify_(std::move(notify)) {}

  void send(const Response& next);
  void fail(std::exception_ptr error);
  bool is_cancelled() const { return cancelled_; }

 private:
  friend class Reply;

  void announce();
  bool wait(bool until_done, std::optional<std::chrono::nanoseconds> timeout);

  std::atomic<bool> cancelled_ = false;
  std::mutex mutex_;
  std::condition_variable came_;
  std::condition_variable ended_;
  std::function<void()> notify_;
  Response pending_;
  std::exception_ptr error_;
  bool fresh_ = false;
  bool done_ = false;
};

}  // namespace packdot
