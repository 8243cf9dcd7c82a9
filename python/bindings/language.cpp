// Tokenizers, language models and generation.
#include <utility>

#include "devices.h"
#include "packdot/engine.h"
#include "requests.h"
#include "support.h"

namespace packdot::python {
namespace {

using Tokens = std::vector<Token>;

struct SharedModel {
  /// Has the device's turn while it calls `work`.
  template <class Work>
  auto use(Work work) {
    return unattended(device->turns, [&, unwanted = std::exchange(dropped, {})]() mutable {
      unwanted.clear();
      return work();
    });
  }

  std::shared_ptr<SharedDevice> device;
  LanguageModel model;
  /// Python may free a sequence while another thread runs the model, so its pages return at the
  /// next turn. The GIL guards this.
  std::vector<Sequence> dropped;
};

struct SharedSequence {
  SharedSequence(std::shared_ptr<SharedModel> owner, Sequence sequence)
      : owner(std::move(owner)), sequence(std::move(sequence)) {}
  ~SharedSequence() { owner->dropped.push_back(std::move(sequence)); }

  /// Ends the answer that is being written to it, if any.
  Sequence& change(const SharedModel& model) {
    check(owner.get() == &model, "the sequence belongs to another model");
    ++changes;
    return sequence;
  }

  std::shared_ptr<SharedModel> owner;
  Sequence sequence;
  uint64_t changes = 0;
};

class Answer {
 public:
  Answer(const std::shared_ptr<SharedSequence>& sequence, const Prompts& prompts,
         const Request& request)
      : sequence_(sequence), sampler_(request.sampling) {
    SharedModel& owner = *sequence->owner;
    owner.use([&] {
      generator_.emplace(owner.model, sequence->change(owner), prompts.tokenizer(), sampler_,
                         request.prompt, request.generation);
      changes_ = sequence->changes;
    });
  }

  /// The text of the next pass, which may be empty, or nothing once the answer has ended.
  std::optional<std::string> step() {
    return sequence_->owner->use([&]() -> std::optional<std::string> {
      if (ended_) return std::nullopt;
      check(sequence_->changes == changes_,
            "the answer cannot go on, since another call has used its sequence");
      const size_t before = generator_->result().text.size();
      ended_ = !generator_->step();
      return generator_->result().text.substr(before);
    });
  }

  auto result() {
    const Generation g = sequence_->owner->use([&] { return generator_->result(); });
    return std::tuple(g.text, g.tokens, stop_reason_name(g.reason), g.reused_tokens,
                      g.prefill_tokens, g.prefill_seconds, g.decode_seconds, g.drafted_tokens,
                      g.accepted_tokens);
  }

 private:
  std::shared_ptr<SharedSequence> sequence_;
  Sampler sampler_;
  std::optional<Generator> generator_;
  uint64_t changes_ = 0;
  bool ended_ = false;
};

nb::object logits(SharedModel& self, SharedSequence& text, const Tokens& tokens) {
  return to_numpy(self.use([&] {
    Sequence& sequence = text.change(self);
    sequence.truncate(0);
    return self.model.logits({{{&sequence, tokens, Predict::All}}});
  }));
}

nb::object step(SharedModel& self, const std::vector<std::pair<SharedSequence*, Tokens>>& batch) {
  return to_numpy(self.use([&] {
    std::vector<ModelInput> inputs;
    for (const auto& [sequence, tokens] : batch)
      inputs.push_back({&sequence->change(self), tokens});
    return self.model.logits(inputs);
  }));
}

void bind_tokenizer(nb::module_& module) {
  nb::class_<Prompts>(module, "Tokenizer")
      .def(
          "__init__",
          [](Prompts* self, const Checkpoint& checkpoint) {
            new (self) Prompts(checkpoint.metadata);
          },
          WithoutGil())
      .def_prop_ro("size", [](const Prompts& self) { return self.tokenizer().size(); })
      .def_prop_ro("start_token",
                   [](const Prompts& self) { return self.tokenizer().start_token(); })
      .def_prop_ro("end_tokens",
                   [](const Prompts& self) {
                     const std::span<const Token> ends = self.tokenizer().end_tokens();
                     return Tokens(ends.begin(), ends.end());
                   })
      .def(
          "encode",
          [](const Prompts& self, std::string_view text, bool start, bool control, bool end) {
            return self.tokenizer().encode(text, {.start = start, .control = control, .end = end});
          },
          WithoutGil())
      .def(
          "encode_chat",
          [](const Prompts& self, std::string_view json) {
            const Json chat(json, "the chat");
            return self.chat().encode(read_messages(chat["messages"]), chat_options_of(chat));
          },
          WithoutGil())
      .def("decode", [](const Prompts& self, const Tokens& tokens) {
        const std::string text = unattended([&] { return self.tokenizer().decode(tokens); });
        return nb::bytes(text.data(), text.size());
      });
}

}  // namespace

void bind_language(nb::module_& module) {
  bind_tokenizer(module);

  using Model = std::shared_ptr<SharedModel>;
  nb::class_<SharedModel>(module, "LanguageModel")
      .def("__init__",
           [](SharedModel* self, const Checkpoint& checkpoint,
              const std::shared_ptr<SharedDevice>& device, int context, int sequences,
              int batch_tokens, const KvOptions& kv, int snapshot_memory, const DraftOptions& draft,
              const std::vector<Adapter>& adapters) {
             new (self) SharedModel{device, unattended(device->turns, [&] {
                                      return LanguageModel(checkpoint, device->device,
                                                           {context, sequences, batch_tokens, kv,
                                                            snapshot_memory, draft, adapters});
                                    })};
           })
      .def_prop_ro("device_name",
                   [](const SharedModel& self) { return self.model.device().info().name; })
      .def_prop_ro("context", [](const SharedModel& self) { return self.model.context(); })
      .def_prop_ro("vocabulary",
                   [](const SharedModel& self) { return self.model.config().vocabulary; })
      .def_prop_ro("experts", [](const SharedModel& self) { return self.model.config().experts; })
      .def_prop_ro("chosen_experts",
                   [](const SharedModel& self) { return self.model.config().chosen_experts; })
      .def_prop_ro("sliding_window",
                   [](const SharedModel& self) { return self.model.config().sliding_window; })
      .def_prop_ro("recurrent_layers",
                   [](const SharedModel& self) { return self.model.config().recurrent_layers; })
      .def_prop_ro("state_bytes", [](const SharedModel& self) { return self.model.state_bytes(); })
      .def_prop_ro("weight_bytes",
                   [](const SharedModel& self) { return self.model.weight_bytes(); })
      .def("logits", logits)
      .def("step", step);

  nb::class_<SharedSequence>(module, "Sequence")
      .def(
          "__init__",
          [](SharedSequence* self, const Model& owner, const SharedSequence* prefix,
             const std::string& adapter) {
            LanguageModel& model = owner->model;
            new (self) SharedSequence(owner, owner->use([&] {
              return prefix != nullptr ? model.fork(prefix->sequence) : model.new_sequence(adapter);
            }));
          },
          "model"_a, "prefix"_a.none(), "adapter"_a)
      .def("tokens",
           [](SharedSequence& self) {
             return self.owner->use([&] {
               return Tokens(self.sequence.tokens().begin(), self.sequence.tokens().end());
             });
           })
      .def("cached_tokens",
           [](SharedSequence& self) {
             return self.owner->use([&] { return self.sequence.cached_tokens(); });
           })
      .def("truncate", [](SharedSequence& self, int64_t length) {
        self.owner->use([&] { self.change(*self.owner).truncate(length); });
      });

  nb::class_<Answer>(module, "Answer")
      .def(nb::init<const std::shared_ptr<SharedSequence>&, const Prompts&, const Request&>())
      .def("step", &Answer::step)
      .def("result", &Answer::result);
}

}  // namespace packdot::python
