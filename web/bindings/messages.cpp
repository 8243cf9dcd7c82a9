#include "messages.h"

#include <emscripten/heap.h>

#include <set>

#include "support.h"

extern "C" {
void packdot_send(const char* json);
void packdot_copy_array(int index, void* to);
bool packdot_cancelled();
}

namespace packdot::web {
namespace {

Message heap_array(const char* type, std::span<const std::byte> bytes) {
  return {{"heapArray", type},
          {"address", reinterpret_cast<uintptr_t>(bytes.data())},
          {"bytes", bytes.size()}};
}

/// connection.js has put its type, its length and an index in the array's place.
template <class T>
std::vector<T> elements_of(const Json& array, std::string_view type) {
  check(array.is(Json::Kind::Object) && array["typedArray"].maybe<std::string>() == type,
        "{} must be a {}", array.path(), type);
  std::vector<T> values(array["length"].integer(0));
  packdot_copy_array(array["index"].as<int>(), values.data());
  return values;
}

}  // namespace

Message typed_array(std::span<const float> values) {
  return heap_array("Float32Array", std::as_bytes(values));
}

Message typed_array(std::span<const uint8_t> values) {
  return heap_array("Uint8Array", std::as_bytes(values));
}

std::vector<float> floats_of(const Json& array) {
  return elements_of<float>(array, "Float32Array");
}

std::vector<uint8_t> levels_of(const Json& array) {
  return elements_of<uint8_t>(array, "Uint8ClampedArray");
}

void send(std::string_view type, const Message& value) {
  const std::string text = Message{{"type", type}, {"value", value}}.dump(
      -1, ' ', false, Message::error_handler_t::replace);
  packdot_send(text.c_str());
}

std::vector<Lora> loras_of(const Json& request) {
  std::vector<Lora> loras;
  for (const Json& scale : request["loraScales"].items())
    loras.push_back(
        {request["paths"]["lora" + std::to_string(loras.size())].text(), scale.as<float>()});
  return loras;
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
