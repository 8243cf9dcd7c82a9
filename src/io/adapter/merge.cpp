#include <algorithm>
#include <utility>

#include "families/tensor_table.h"
#include "io/gguf_types.h"
#include "io/lora_file.h"
#include "io/tensor_scales.h"
#include "packdot/adapter.h"

namespace packdot {
namespace {

CheckpointTensor with_low_rank(const CheckpointTensor& tensor, std::vector<LowRankUpdate> updates,
                               int threads) {
  const uint64_t nbytes = element_count(tensor.shape) * sizeof(float);
  return {tensor.name, tensor.shape, "f32", nbytes,
          [tensor, updates = std::move(updates), threads] {
            std::vector<float> weights = dequantize(tensor.read());
            for (const LowRankUpdate& update : updates) {
              add_low_rank(std::span(weights).subspan(update.first_row * tensor.shape[1]),
                           dequantize(update.a.read()), dequantize(update.b.read()), update.rank(),
                           update.scale, threads);
            }
            return quantize(weights, tensor.shape[0], tensor.shape[1], Format::F32);
          }};
}

}  // namespace

Checkpoint merge_adapters(Checkpoint model, int threads) {
  std::map<std::string, std::vector<LowRankUpdate>> updates;
  for (const Adapter& adapter : std::exchange(model.adapters, {})) {
    model.inputs = hold_inputs({}, {model.inputs, adapter.inputs});
    for (const auto& [name, update] : adapter.updates) updates[name].push_back(update);
  }
  const std::string head = weight_name(TensorRole::Head);
  const CheckpointTensor* embedding = model.find(weight_name(TensorRole::Embedding));
  if (updates.contains(head) && model.find(head) == nullptr && embedding != nullptr) {
    model.tensors.push_back(*embedding);
    model.tensors.back().name = head;
  }
  for (auto& [name, own] : updates) {
    // Reading has applied it.
    if (const std::string scale = gguf::scale_name(name); !is_routing_scale(model, scale))
      std::erase_if(model.tensors,
                    [&](const CheckpointTensor& each) { return each.name == scale; });
    const auto tensor = std::ranges::find(model.tensors, name, &CheckpointTensor::name);
    check(tensor != model.tensors.end(), "the model has no tensor {} for an adapter", name);
    for (const LowRankUpdate& update : own) check_update(name, tensor->shape, update);
    *tensor = with_low_rank(*tensor, std::move(own), threads);
  }
  return model;
}

}  // namespace packdot
