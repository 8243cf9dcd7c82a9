#include "messages.h"

#include <emscripten/heap.h>

#include <set>

extern "C" {
void packdot_send(const char* json, const uint8_t* bytes, size_t size);
bool packdot_cancelled();
}

namespace packdot::web {

void send(std::string_view type, const Message& value, std::span<const uint8_t> bytes) {
  const std::string text = Message{{"type", type}, {"value", value}}.dump(
      -1, ' ', false, Message::error_handler_t::replace);
  packdot_send(text.c_str(), bytes.data(), bytes.size());
}

bool cancelled() { return packdot_cancelled(); }

struct Meter::State {
  std::string stage;
  uint64_t total = 0;
  uint64_t done = 0;
  std::set<std::string> seen;  ///< some tensors are read twice
};

Meter::Meter(Checkpoint& checkpoint, std::string stage)
    : state_(std::make_shared<State>(std::move(stage))) {
  for (CheckpointTensor& tensor : checkpoint.tensors) {
    state_->total += tensor.nbytes;
    tensor.read = [state = state_, plain = tensor] {
      PackedMatrix matrix = plain.read();
      if (state->seen.insert(plain.name).second) {
        state->done += plain.nbytes;
        send("progress", {{"stage", state->stage}, {"done", state->done}, {"total", state->total}});
      }
      return matrix;
    };
  }
}

void Meter::restart(std::string stage) { *state_ = {std::move(stage), state_->total}; }

Message model_info(const Device& device, uint64_t weight_bytes) {
  return {{"device", device.info().description},
          {"weightBytes", weight_bytes},
          {"heapBytes", emscripten_get_heap_size()}};
}

}  // namespace packdot::web
