#include "packdot/engine.h"

#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "core/check.h"
#include "core/fork.h"
#include "engine/batcher.h"
#include "io/embedding_keys.h"
#include "runtime/best_device.h"

namespace packdot {

namespace {

/// Refuses, before the weights are loaded, a tokenizer that is not the model's.
Prompts prompts_of(const Checkpoint& checkpoint) {
  Prompts prompts(checkpoint.metadata);
  check_vocabulary(prompts.tokenizer(), model_spec(checkpoint));
  return prompts;
}

}  // namespace

class Engine::State {
 public:
  State(const Checkpoint& checkpoint, const Device& device, const EngineOptions& options)
      : device_info(device.info()),
        prompts(prompts_of(checkpoint)),
        pooling(checkpoint.metadata.integer(embedding_keys::pooling_key(checkpoint.metadata))
                    .value_or(0)),
        has_head(embedding_keys::has_head(checkpoint.metadata)),
        batcher(checkpoint, device, options, device.queues_downloads()),
        status_(batcher.status()) {
    device.synchronize();
    thread_ = std::thread([this] { run(); });
  }

  ~State() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  /// A child of fork() has no thread, and its copy of the mutex may be held.
  bool is_inherited() const { return forks_ != fork_count(); }

  EngineStatus status() const {
    const std::unique_lock lock = locked();
    EngineStatus status = status_;
    status.waiting += std::ssize(incoming_);
    return status;
  }

  void add(std::span<const std::shared_ptr<Job>> jobs) {
    const std::unique_lock lock = locked();
    const EngineOptions& options = batcher.options();
    const int64_t all =
        status_.running + status_.waiting + std::ssize(incoming_) + std::ssize(jobs);
    if (options.queue && all > int64_t{options.sequences} + *options.queue)
      throw QueueFull(fmt::format("the queue of {} requests is full", *options.queue));
    incoming_.insert(incoming_.end(), jobs.begin(), jobs.end());
    wake_.notify_one();
  }

  const DeviceInfo device_info;
  const Prompts prompts;
  const int64_t pooling;
  const bool has_head;
  Batcher batcher;  ///< other threads read only its spec, adapters and options

 private:
  std::unique_lock<std::mutex> locked() const {
    check(!is_inherited(), "an engine does not survive fork(): make it in the child");
    return std::unique_lock(mutex_);
  }

  void run() {
    std::vector<std::shared_ptr<Job>> jobs;
    for (bool busy = false, stopping = false; !stopping; jobs.clear()) {
      const EngineStatus status = batcher.status();
      {
        std::unique_lock lock(mutex_);
        status_ = status;
        wake_.wait(lock, [&] { return busy || stopping_ || !incoming_.empty(); });
        status_.waiting += std::ssize(incoming_);
        jobs.swap(incoming_);
        stopping = stopping_;
      }
      for (std::shared_ptr<Job>& job : jobs) batcher.add(std::move(job));
      if (!stopping) busy = batcher.step();
    }
    batcher.cancel_all();
  }

  int forks_ = fork_count();
  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::shared_ptr<Job>> incoming_;
  EngineStatus status_;
  bool stopping_ = false;
  std::thread thread_;
};

Engine::Engine(const Checkpoint& checkpoint, const Device& device, const EngineOptions& options)
    : state_(load_on_best(device, [&](const Device& on) {
        return std::make_unique<State>(checkpoint, on, options);
      })) {}

DeviceInfo Engine::device() const { return state_->device_info; }

Engine::Engine(Engine&&) noexcept = default;

Engine& Engine::operator=(Engine&& other) noexcept {
  std::swap(state_, other.state_);
  return *this;
}

Engine::~Engine() {
  // It would wait for ever for its thread.
  if (state_ && state_->is_inherited()) std::ignore = state_.release();
}

const ModelConfig& Engine::config() const { return state_->batcher.spec(); }

const EngineOptions& Engine::options() const { return state_->batcher.options(); }

const Prompts& Engine::prompts() const { return state_->prompts; }

Pooling Engine::pooling() const {
  using namespace embedding_keys;
  if (state_->pooling == kMean) return Pooling::Mean;
  check(state_->pooling == kUnstated || state_->pooling == kLast,
        "the model's own pooling is not supported, only the last token's and the mean");
  return Pooling::Last;
}

EngineStatus Engine::status() const { return state_->status(); }

Reply Engine::submit(Request request) {
  std::vector<Request> one;
  one.push_back(std::move(request));
  return std::move(submit(std::move(one)).front());
}

std::vector<Reply> Engine::submit(std::vector<Request> requests) {
  std::vector<std::shared_ptr<Job>> jobs;
  std::vector<Reply> replies;
  for (Request& request : requests) {
    check(state_->has_head || request.pooling != Pooling::None, embedding_keys::kNoHeadRefusal);
    const int adapter = state_->batcher.adapters().choice_named(request.adapter);
    jobs.push_back(
        std::make_shared<Job>(std::move(request), prompts().tokenizer(), options().context));
    jobs.back()->adapter = adapter;
    replies.emplace_back(jobs.back()->channel());
  }
  state_->add(jobs);
  return replies;
}

}  // namespace packdot
