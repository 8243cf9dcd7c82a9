// What the core tells the page. packdot.d.ts describes the fields.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/adapter.h"
#include "packdot/checkpoint.h"
#include "packdot/device.h"
#include "packdot/json.h"

namespace packdot::web {

using Message = nlohmann::json;

/// Text that is not UTF-8 gets U+FFFD.
void send(std::string_view type, const Message& value);

/// In a message, these stand for a copy of the values, which is made as it is sent.
Message typed_array(std::span<const float> values);
Message typed_array(std::span<const uint8_t> values);
/// The request's Float32Array, and its Uint8ClampedArray.
std::vector<float> floats_of(const Json& array);
std::vector<uint8_t> levels_of(const Json& array);

/// Those of a request to load a model.
std::vector<Lora> loras_of(const Json& request);

/// Whether the page has asked to stop. That arrives only while the core waits for the GPU.
bool cancelled();

/// Sends "progress" as the tensors of a checkpoint are read.
class Meter {
 public:
  Meter(Checkpoint& checkpoint, std::string stage);

  /// For another pass over the tensors.
  void restart(std::string stage);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// What is known of any model once it is loaded.
Message model_info(const Device& device, uint64_t weight_bytes);

}  // namespace packdot::web
