#include "models/layer_split.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "families/tensor_table.h"

namespace packdot {
namespace {

/// Equal, unless all are GPUs that tell.
std::vector<double> rooms_of(const std::vector<Device>& devices) {
  std::vector<double> rooms;
  for (const Device& device : devices) {
    const std::optional<uint64_t> free = device.free_memory();
    if (!free || device.kind() == DeviceKind::Host) return std::vector<double>(devices.size(), 1);
    rooms.push_back(static_cast<double>(*free) + 1);
  }
  return rooms;
}

/// A layer stays with the cache that it reads, and the table of n-grams with the first member.
bool can_start_run(const ModelSpec& spec, int layer) {
  return layer > std::max(spec.ngrams.layer, 0) &&
         std::none_of(spec.layer_specs.begin() + layer, spec.layer_specs.end(),
                      [&](const LayerSpec& each) {
                        const auto* own = std::get_if<AttentionSpec>(&each.mixer);
                        return own != nullptr && own->cache_of >= 0 && own->cache_of < layer;
                      });
}

}  // namespace

LayerSplit::LayerSplit(const Checkpoint& checkpoint, const ModelSpec& spec, const Device& device)
    : members_(spec.layer_specs.size()), cache_shares_(device.members().size()) {
  std::vector<double> bytes(spec.layers);
  for (const TensorSpec& wanted : tensor_table(spec)) {
    const CheckpointTensor* tensor = checkpoint.find(weight_name(wanted.role, wanted.layer));
    if (tensor == nullptr || stays_in_file(spec, wanted.role)) continue;
    bytes[wanted.layer < spec.layers ? std::max(wanted.layer, 0) : 0] +=
        static_cast<double>(tensor->nbytes);
  }
  std::vector<double> ends = rooms_of(device.members());
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  const double scale = ends.back() / std::accumulate(bytes.begin(), bytes.end(), 0.0);
  double before = 0;
  size_t member = 0;
  for (int layer = 0; layer < spec.layers; before += bytes[layer++]) {
    const double middle = (before + bytes[layer] / 2) * scale;
    if (member + 1 < ends.size() && middle > ends[member] && can_start_run(spec, layer)) ++member;
    members_[layer] = member;
  }

  // Layers of one kind have equally large caches.
  std::map<std::tuple<int, int, int, int>, std::vector<size_t>> kinds;
  for (size_t layer = 0; layer < members_.size(); ++layer) {
    const auto* own = std::get_if<AttentionSpec>(&spec.layer_specs[layer].mixer);
    if (own == nullptr) kinds[{}].push_back(members_[layer]);
    if (own != nullptr && own->cache_of < 0)
      kinds[{own->kv_heads, own->head_size, own->window, own->index.heads}].push_back(
          members_[layer]);
  }
  for (const auto& [kind, holders] : kinds) {
    for (const size_t each : holders) {
      const auto own = static_cast<double>(std::ranges::count(holders, each));
      cache_shares_[each] =
          std::max(cache_shares_[each], own / static_cast<double>(holders.size()));
    }
  }
}

}  // namespace packdot
