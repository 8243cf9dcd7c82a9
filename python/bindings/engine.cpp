// The engine. Its thread never takes the GIL.
#include "packdot/engine.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "devices.h"
#include "support.h"

namespace packdot::python {
namespace {

/// Tells an event loop which replies have news, through a pipe that it can wait on.
class Mailbox {
 public:
  Mailbox() {
    check(pipe(ends_.data()) == 0, "too many files are open");
    for (const int end : ends_) {
      fcntl(end, F_SETFL, O_NONBLOCK);
      fcntl(end, F_SETFD, FD_CLOEXEC);
    }
  }
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox() {
    for (const int end : ends_) close(end);
  }

  int fileno() const { return ends_[0]; }

  void post(uint64_t name) {
    const std::scoped_lock lock(mutex_);
    if (names_.empty()) std::ignore = write(ends_[1], "", 1);
    names_.push_back(name);
  }

  std::vector<uint64_t> take() {
    const std::scoped_lock lock(mutex_);
    char byte = 0;
    std::ignore = read(ends_[0], &byte, 1);  // NOLINT(clang-analyzer-unix.BlockInCriticalSection)
    return std::exchange(names_, {});
  }

 private:
  std::array<int, 2> ends_{};
  std::mutex mutex_;
  std::vector<uint64_t> names_;
};

/// Which loop wants a reply's news is known only when it is awaited.
struct Address {
  std::mutex mutex;
  std::shared_ptr<Mailbox> mailbox;
  uint64_t name = 0;
};

/// A pointer that nanobind made would take the GIL when it is freed, perhaps on the engine's
/// thread.
struct SharedMailbox {
  std::shared_ptr<Mailbox> mailbox = std::make_shared<Mailbox>();
};

struct AwaitableReply {
  Reply reply;
  std::shared_ptr<Address> address;
};

struct SharedEngine {
  std::shared_ptr<Engine> open() const {
    check(engine != nullptr, "the engine is closed");
    return engine;
  }

  std::shared_ptr<Engine> engine;  ///< the GIL guards the pointer
};

nb::list submit(const SharedEngine& self, std::vector<Request> requests) {
  std::vector<std::shared_ptr<Address>> addresses;
  for (Request& request : requests) {
    request.notify = [address = addresses.emplace_back(std::make_shared<Address>())] {
      const std::scoped_lock lock(address->mutex);
      if (address->mailbox) address->mailbox->post(address->name);
    };
  }
  std::vector<Reply> replies =
      unattended([&, engine = self.open()] { return engine->submit(std::move(requests)); });
  nb::list list;
  for (size_t i = 0; i < replies.size(); ++i)
    list.append(AwaitableReply{std::move(replies[i]), addresses[i]});
  return list;
}

auto rows_of(const std::vector<ScoredToken>& all) {
  std::vector<std::tuple<Token, float, std::vector<std::pair<Token, float>>>> rows;
  for (const ScoredToken& scored : all) {
    auto& others = std::get<2>(rows.emplace_back(scored.token, scored.logprob, 0));
    for (const auto& [token, logprob] : scored.alternatives) others.emplace_back(token, logprob);
  }
  return rows;
}

nb::tuple take(AwaitableReply& self) {
  const Response r = self.reply.take();
  std::vector<std::tuple<std::string, std::string, std::string>> calls;
  calls.reserve(r.tool_calls.size());
  for (const ToolCall& call : r.tool_calls) calls.emplace_back(call.id, call.name, call.arguments);
  const auto reason = r.done ? std::optional(stop_reason_name(r.reason)) : std::nullopt;
  return nb::make_tuple(r.text, r.tokens, r.reasoning, calls, rows_of(r.logprobs),
                        rows_of(r.prompt_logprobs), r.embedding, reason, r.reused_tokens,
                        r.drafted_tokens, r.accepted_tokens);
}

}  // namespace

void bind_engine(nb::module_& module) {
  nb::class_<SharedMailbox>(module, "Mailbox")
      .def(nb::init<>())
      .def("fileno", [](const SharedMailbox& self) { return self.mailbox->fileno(); })
      .def("take", [](const SharedMailbox& self) { return self.mailbox->take(); });

  nb::class_<AwaitableReply>(module, "Reply")
      .def("take", take)
      .def("cancel", [](AwaitableReply& self) { self.reply.cancel(); })
      .def(
          "wait",
          [](const AwaitableReply& self, bool until_done, int milliseconds) {
            const std::chrono::milliseconds limit(milliseconds);
            return until_done ? self.reply.wait_until_done(limit) : self.reply.wait(limit);
          },
          WithoutGil())
      .def("post_to", [](AwaitableReply& self, const SharedMailbox& shared, uint64_t name) {
        const std::scoped_lock lock(self.address->mutex);
        self.address->mailbox = shared.mailbox;
        self.address->name = name;
      });

  nb::class_<SharedEngine>(module, "Engine")
      .def(
          "__init__",
          [](SharedEngine* self, const Checkpoint& checkpoint, const SharedDevice& like,
             int context, int sequences, int batch_tokens, const KvOptions& kv,
             uint64_t cache_bytes, bool prefix_cache, std::optional<int> queue,
             const DraftOptions& draft, const std::vector<Adapter>& adapters) {
            new (self) SharedEngine{std::make_shared<Engine>(
                checkpoint, Device::open(like.asked_for, like.options),
                EngineOptions{context, sequences, batch_tokens, kv, cache_bytes, prefix_cache,
                              queue, draft, adapters})};
          },
          "checkpoint"_a, "like"_a, "context"_a, "sequences"_a, "batch_tokens"_a, "kv"_a,
          "cache_bytes"_a, "prefix_cache"_a, "queue"_a.none(), "draft"_a, "adapters"_a,
          WithoutGil())
      .def_prop_ro("context",
                   [](const SharedEngine& self) { return self.open()->options().context; })
      .def_prop_ro("width", [](const SharedEngine& self) { return self.open()->config().width; })
      .def_prop_ro("pooling", [](const SharedEngine& self) { return self.open()->pooling(); })
      .def("tokenizer", [](const SharedEngine& self) { return self.open()->prompts(); })
      .def("status",
           [](const SharedEngine& self) {
             const EngineStatus s = self.open()->status();
             return std::tuple(s.running, s.waiting, s.cache_bytes, s.cache_bytes_in_use, s.passes,
                               s.prompt_tokens, s.reused_tokens, s.output_tokens, s.preemptions,
                               s.drafted_tokens, s.accepted_tokens);
           })
      .def("submit", submit)
      .def("close", [](SharedEngine& self) {
        unattended([engine = std::move(self.engine)]() mutable { engine.reset(); });
      });
}

}  // namespace packdot::python
