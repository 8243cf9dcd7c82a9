// What the LoRA files of language and image models share.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "core/json_fields.h"
#include "io/input_file.h"

namespace packdot {

/// A module's update is scale · up · down.
struct LoraModule {
  std::optional<StoredTensor> down;  ///< [rank, inputs]
  std::optional<StoredTensor> up;    ///< [outputs, rank]
  std::optional<StoredTensor> alpha;

  /// `down` and `up`, unless they are for a matrix of another shape.
  std::pair<StoredTensor, StoredTensor> fitting(int64_t rows, int64_t cols) const;
  /// `factor` · alpha / rank, by PEFT's `settings`. Without an alpha, the update is as it is meant.
  float scale(const std::string& name, const Fields& settings, float factor) const;
};

/// By their names, without a prefix.
std::map<std::string, LoraModule> lora_modules(const std::vector<StoredTensor>& tensors,
                                               std::span<const std::string_view> prefixes);

/// Refuses one that was read for a base of other shapes.
void check_update(const std::string& tensor, std::span<const int64_t> shape,
                  const LowRankUpdate& update);

/// weights += scale · b · a.
void add_low_rank(std::span<float> weights, std::span<const float> a, std::span<const float> b,
                  int64_t rank, float scale, int threads);

}  // namespace packdot
