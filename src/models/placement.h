#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "models/layer_split.h"
#include "packdot/checkpoint.h"
#include "packdot/device.h"
#include "packdot/model_spec.h"

namespace packdot {

/// Says which of a language model's matrices stay on the host, where its GPU has too little memory.
/// It decides as they are loaded, from what is free by then, since only a back end knows how large
/// they become.
class Placement {
 public:
  /// For that member of the device. `later_bytes` are to be left free on it, for the cache and the
  /// activations.
  Placement(const Checkpoint& checkpoint, const ModelSpec& spec, const Device& device,
            const LayerSplit& split, size_t member, uint64_t later_bytes);

  const Device& device() const { return device_; }
  /// Whether matrices can stay behind at all.
  bool has_choice() const { return has_choice_; }
  /// The bytes of weights that the GPU can still take.
  uint64_t gpu_room() const;
  /// For a tensor that is about to be loaded.
  const Device& device_for(std::string_view tensor);

  /// Absent while nothing is there.
  const std::optional<Device>& host() const { return host_; }
  /// On the GPU, for the matrices of any one op. It may be absent.
  const Buffer& streaming_room() const { return streaming_room_; }
  /// What is on the host, and why.
  std::string summary() const;

 private:
  /// In the order in which they give way: the fewer of its bytes a token reads, the sooner.
  enum class Tier : uint8_t { Table, Experts, Layer, Head };
  /// Matrices that go together: a tier and a layer, which is -1 outside the layers.
  using Unit = std::pair<Tier, int>;
  struct Choice {
    uint64_t bytes = 0;
    std::optional<bool> on_host;
  };

  std::optional<Unit> unit_of(std::string_view tensor) const;
  void take_streaming_room();
  bool fits(const Unit& unit) const;

  Device device_;
  std::optional<Device> host_;
  Buffer streaming_room_;
  bool tied_;
  bool has_choice_;
  uint64_t kept_free_;
  uint64_t all_bytes_ = 0;
  std::map<Unit, Choice> units_;
  /// By layer, what only the GPU can hold, and may be yet to come.
  std::map<int, uint64_t> fixed_bytes_;
};

}  // namespace packdot
