#include "models/flux/vae_weights.h"

#include <algorithm>

#include "io/input_file.h"
#include "models/flux/precision.h"
#include "models/tensor_index.h"
#include "runtime/transfer.h"

namespace packdot::flux {
namespace {

/// From [outputs, inputs, taps] to [outputs, taps, inputs].
PackedMatrix taps_first(const CheckpointTensor& tensor, Format format) {
  const std::vector<float> stored = dequantize(tensor.read());
  const int64_t inputs = tensor.shape[1];
  const int64_t taps = tensor.shape[2] * tensor.shape[3];
  std::vector<float> values(stored.size());
  for (int64_t first = 0; first < std::ssize(values); first += inputs * taps) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t c = 0; c < inputs; ++c)
        values[first + tap * inputs + c] = stored[first + c * taps + tap];
    }
  }
  return quantize(values, tensor.shape[0], inputs * taps, format);
}

// Not f16, whose range the activations of such networks are known to leave.
DType activations_of(const Checkpoint& checkpoint, const Device& device, VaePrecision precision) {
  const auto is_bf16 = [](const CheckpointTensor& tensor) {
    return tensor.shape.size() < 2 || tensor.type == format_info(Format::BF16).name;
  };
  const bool allowed =
      precision == VaePrecision::Fastest || std::ranges::all_of(checkpoint.tensors, is_bf16);
  return allowed && multiplies_halves(device) ? DType::BF16 : DType::F32;
}

}  // namespace

VaeWeights::VaeWeights(const Checkpoint& checkpoint, const VaeConfig& config, const Device& device,
                       VaePrecision precision)
    : groups(config.groups), activations(activations_of(checkpoint, device, precision)) {
  TensorIndex index(checkpoint);
  const Format format = activations == DType::BF16 ? Format::BF16 : Format::F32;
  for (const CheckpointTensor& wanted : vae_tensors(config)) {
    if (!wanted.name.ends_with(".weight")) continue;
    const std::string name = wanted.name.substr(0, wanted.name.rfind('.'));
    const int64_t outputs = wanted.shape[0];
    Part& part = parts[name];
    part.bias = to_device(device, index.floats(name + ".bias", outputs));
    if (wanted.shape.size() == 1) {
      part.gains = to_device(device, index.floats(wanted.name, outputs));
      part.factors = device.allocate(DType::F32, 2, outputs);
    } else {
      const CheckpointTensor& tensor = index.take(wanted.name, wanted.shape);
      part.taps = about("tensor " + tensor.name, [&] {
        return device.load({{taps_first(tensor, format)}}, {.finite = true});
      });
    }
  }
}

}  // namespace packdot::flux
