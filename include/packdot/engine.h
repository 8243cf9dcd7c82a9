// A language model that answers many requests at once. docs/engine.md says how it works.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "packdot/error.h"
#include "packdot/export.h"
#include "packdot/generate.h"
#include "packdot/prompts.h"

namespace packdot {

struct EngineOptions {
  int context = 0;    ///< most tokens in a request; 0: as trained, or as many as the cache holds
  int sequences = 0;  ///< most requests in one pass; 0: 256 on CUDA, and otherwise 16
  /// Most tokens in one pass. Fewer make answers flow more evenly while prompts arrive. 0: 1024 or
  /// more on CUDA, and otherwise 512.
  int batch_tokens = 0;
  KvOptions kv;
  /// For pages and recurrent states, taken as it is needed. 0: most of what the weights leave free
  /// on a GPU, and half of that on the CPU.
  uint64_t cache_bytes = 0;
  /// Keeps the pages of finished requests while there is room, for prompts that begin alike.
  bool prefix_cache = true;
  std::optional<int> queue;  ///< most requests that wait for room; by default any number
  DraftOptions draft;
  /// Each request may pick one of these by its name, besides the checkpoint's own. They share
  /// passes, but no prefixes.
  std::vector<Adapter> adapters;
};

enum class Pooling : uint8_t { None, Last, Mean };

/// The two callbacks of its `generation` run on the engine's thread, where all requests wait for
/// them.
struct Request : Question {
  /// Asks for each token's log-probability, and for this many alternatives.
  std::optional<int> logprobs;
  /// Asks for those of the prompt's tokens from this position on, which is at least 1.
  std::optional<int64_t> score_from;
  /// Asks for the prompt's embedding in place of an answer.
  Pooling pooling = Pooling::None;
  /// Called on the engine's thread when a Reply that was empty has something to take. It must be
  /// quick, and must not use the Reply.
  std::function<void()> notify;
  std::string adapter;  ///< empty, or the name of one of EngineOptions::adapters
};

/// An answer, or the next part of one. `prefill_seconds` includes the wait in the queue.
struct PACKDOT_API Response : Generation {
  std::vector<ScoredToken> logprobs;  ///< of `tokens` and of the end token, if asked
  std::vector<ScoredToken> prompt_logprobs;
  std::vector<float> embedding;  ///< of length 1
  bool done = false;             ///< this is the end, and has the reason and the times

  void append(const Response& next);
};

class Channel;

/// The caller's end of a request. Destroying it cancels the request. Any thread may use it, also
/// after the engine has gone. If the request has failed, taking from it throws that Error.
class PACKDOT_API Reply {
 public:
  explicit Reply(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}
  Reply(Reply&&) noexcept = default;
  Reply& operator=(Reply&& other) noexcept;
  ~Reply();

  /// What has come since the last call, which may be nothing.
  Response take();
  /// Waits for something to take, or for the end. Both return false if the time runs out.
  bool wait(std::optional<std::chrono::nanoseconds> timeout = {}) const;
  bool wait_until_done(std::optional<std::chrono::nanoseconds> timeout = {}) const;
  /// Waits for the end, and takes.
  Response get();
  /// The answer ends after the current pass.
  void cancel();

 private:
  std::shared_ptr<Channel> channel_;
};

/// More requests would wait than EngineOptions::queue allows.
class PACKDOT_API QueueFull : public Error {
 public:
  using Error::Error;
};

struct EngineStatus {
  bool healthy = true;  ///< false once the device has failed, after which every request does
  int64_t running = 0;
  int64_t waiting = 0;
  uint64_t cache_bytes = 0;
  uint64_t cache_bytes_in_use = 0;  ///< with the prefixes that it keeps

  // These count from the start.
  int64_t passes = 0;
  int64_t prompt_tokens = 0;
  int64_t reused_tokens = 0;  ///< of those
  int64_t output_tokens = 0;
  int64_t preemptions = 0;
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;  ///< of those
};

/// Runs the model on a thread of its own, so nothing else may use the device. Any number of threads
/// may submit, and their requests share its passes. Destroying it cancels them all.
class PACKDOT_API Engine {
 public:
  Engine(const Checkpoint& checkpoint, const Device& device, const EngineOptions& options = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  /// The one that it was given, or its Device::for_models.
  DeviceInfo device() const;
  const ModelConfig& config() const;
  /// With the defaults filled in. Of the adapters, only the names are left.
  const EngineOptions& options() const;
  const Prompts& prompts() const;
  /// How the model's makers pool its embeddings; Last if they do not say. Refuses other kinds.
  Pooling pooling() const;
  EngineStatus status() const;

  /// Refuses a bad request at once.
  Reply submit(Request request);
  /// Takes all or none.
  std::vector<Reply> submit(std::vector<Request> requests);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace packdot
