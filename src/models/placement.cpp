#include "models/placement.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "core/sizes.h"
#include "families/tensor_table.h"

namespace packdot {
namespace {

/// A driver takes memory for kernels and programs as they are first used.
uint64_t driver_margin(const Device& device) {
  constexpr uint64_t kMost = 256 << 20;
  return device.options().gpu_memory > 0 ? 0
                                         : std::min(device.free_memory().value_or(0) / 32, kMost);
}

/// Repacking adds a few percent.
uint64_t repacked(uint64_t bytes) { return bytes + bytes / 32; }

}  // namespace

Placement::Placement(const Checkpoint& checkpoint, const ModelSpec& spec, const Device& device,
                     const LayerSplit& split, size_t member, uint64_t later_bytes)
    : device_(device.members()[member]),
      tied_(spec.tied),
      has_choice_(device_.kind() != DeviceKind::Host && device_.free_memory()),
      kept_free_(later_bytes) {
  if (!has_choice_) return;
  kept_free_ += driver_margin(device_);
  for (const TensorSpec& wanted : tensor_table(spec)) {
    const CheckpointTensor* tensor = checkpoint.find(weight_name(wanted.role, wanted.layer));
    if (tensor == nullptr || stays_in_file(spec, wanted.role) ||
        split.member_of(wanted.layer) != member)
      continue;
    const std::optional<Unit> unit = unit_of(tensor->name);
    (unit ? units_[*unit].bytes : fixed_bytes_[wanted.layer]) += tensor->nbytes;
    all_bytes_ += tensor->nbytes;
  }
  if (!device_.uses_handles()) take_streaming_room();
}

/// It is for the largest unit that may give way, and comes before any weights.
void Placement::take_streaming_room() {
  uint64_t needed = all_bytes_;
  uint64_t experts = 0;
  uint64_t largest = 0;
  for (const auto& [unit, choice] : units_) {
    if (unit.first == Tier::Table) needed -= choice.bytes;
    if (unit.first == Tier::Experts) experts += choice.bytes;
    if (unit.first == Tier::Experts || unit.first == Tier::Layer)
      largest = std::max(largest, choice.bytes);
  }
  // With a shared expert, and room to align a few segments.
  const uint64_t bytes = repacked(largest + largest / 64) + 4096;
  // A layer's experts are as large as the dense matrices of many, which every token reads.
  const uint64_t kept = experts > 0 ? repacked(needed - experts) : bytes;
  if (repacked(needed) <= gpu_room() || kept + bytes > gpu_room()) return;
  streaming_room_ = device_.allocate(DType::U8, 1, static_cast<int64_t>(bytes));
}

std::optional<Placement::Unit> Placement::unit_of(std::string_view tensor) const {
  using enum TensorRole;
  const RoleInfo* info = role_named(tensor);
  if (info == nullptr) return std::nullopt;
  const TensorRole role = info->role;
  const int layer = layer_named(tensor);
  if (role == LayerEmbeddings || (role == Embedding && !tied_)) return Unit(Tier::Table, layer);
  if (role >= ExpertGates && role <= ExpertDowns) return Unit(Tier::Experts, layer);
  if (role != Embedding && !info->is_projection() && role < SharedGate) return std::nullopt;
  return Unit(layer < 0 ? Tier::Head : Tier::Layer, layer);
}

uint64_t Placement::gpu_room() const {
  const uint64_t free = device_.free_memory().value_or(0);
  return free - std::min(free, kept_free_);
}

/// Later units of its own tier give way before it does.
bool Placement::fits(const Unit& unit) const {
  uint64_t bytes = units_.at(unit).bytes;
  for (const auto& [other, choice] : units_) {
    if (other.first > unit.first && !choice.on_host) bytes += choice.bytes;
  }
  for (const auto& [layer, fixed] : fixed_bytes_) bytes += fixed;
  return repacked(bytes) <= gpu_room();
}

const Device& Placement::device_for(std::string_view tensor) {
  const std::optional<Unit> unit = has_choice_ ? unit_of(tensor) : std::nullopt;
  if (!unit) return device_;
  fixed_bytes_.erase(fixed_bytes_.begin(), fixed_bytes_.lower_bound(unit->second));
  std::optional<bool>& on_host = units_[*unit].on_host;
  if (!on_host) on_host = !fits(*unit);
  if (!*on_host) return device_;
  if (!host_) host_ = Device::open("cpu", {.threads = device_.options().threads});
  return *host_;
}

std::string Placement::summary() const {
  std::vector<std::string> parts;
  uint64_t bytes = 0;
  for (const Tier tier : {Tier::Table, Tier::Experts, Tier::Layer, Tier::Head}) {
    int all = 0, moved = 0;
    for (const auto& [unit, choice] : units_) {
      if (unit.first != tier) continue;
      ++all;
      if (!choice.on_host.value_or(false)) continue;
      ++moved;
      bytes += choice.bytes;
    }
    if (moved == 0) continue;
    parts.push_back(tier == Tier::Table ? "the embedding"
                    : tier == Tier::Head
                        ? "the output head"
                        : fmt::format("the {} of {} of {} layers",
                                      tier == Tier::Experts ? "experts" : "dense matrices", moved,
                                      all));
  }
  return fmt::format("the model does not fit {}, so {} of its {} stay on the CPU: {}",
                     device_.info().name, readable_size(bytes), readable_size(all_bytes_),
                     fmt::join(parts, ", "));
}

}  // namespace packdot
