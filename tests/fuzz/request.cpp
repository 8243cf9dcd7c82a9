// A request to the server, as a JSON object of its "path" and its "body".
#include <thread>

#include "api.h"
#include "engine/requests.h"
#include "fuzz/support.h"

using namespace packdot;
using namespace packdot::fuzz;

namespace {

Engine tiny_engine() {
  Checkpoint model = speaking(hybrid(16));
  model.metadata.set(keys::kChatTemplate,
                     std::string("{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
                                 "{% for c in m.tool_calls %}<tool_call>{{ c.function.arguments }}"
                                 "{% endfor %}{% endfor %}{# </think> #}"));
  return {model, Device::open("cpu", {.threads = 1}), {.context = 256, .sequences = 2, .queue = 2}};
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  return mutate_json(data, size, most, seed);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static Engine engine = tiny_engine();
  static const auto kApi = server::make_api(engine, {"tiny"});
  attempt([&] {
    const Json input(text_of(data, size), "the input");
    const server::HttpHead head = {.method = "POST",
                                   .path = input["path"].text(),
                                   .host = input["host"].maybe<std::string>().value_or(""),
                                   .origin = input["origin"].maybe<std::string>()};
    if (kApi->screen(head)) return;
    const auto responder = kApi->respond(head, input["body"].dump(), [] {});
    // Long enough for a few tokens. Then the client leaves.
    for (int turn = 0; turn < 30; ++turn) {
      const std::optional<server::Output> output = responder->pull();
      if (output && output->type == "application/json" && output->status != 200)
        require(Json(output->body, "it")["error"]["message"].is(Json::Kind::Text),
                "a refusal says why");
      if (output && !output->more) return;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
  return 0;
}
