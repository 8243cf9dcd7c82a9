#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "packdot/checkpoint.h"
#include "packdot/token.h"

namespace packdot {

/// A two-layer model with random F32 weights. Its widths suit every format.
struct TinyModel {
  static constexpr int kVocabulary = 200;

  std::string architecture = "llama";  ///< qwen2 has biases, and qwen3 norms of q and k
  bool tied = false;
  uint64_t seed = 1;

  Checkpoint checkpoint() const;
};

inline constexpr int kVocabulary = TinyModel::kVocabulary;

inline constexpr uint32_t kSlidingWindow = 70;
/// A TinyModel with that window in the `layers` that are true, or in both.
Checkpoint windowed(const std::vector<bool>& layers = {});
/// DeltaNet, attention with heads of 256, and DeltaNet again.
Checkpoint hybrid(uint32_t state_size = 128, bool mtp = false);

/// Adds a tensor of F32 values, or replaces the one of that name.
void set_tensor(Checkpoint& checkpoint, const std::string& name, const std::vector<int64_t>& shape,
                const std::vector<float>& values);

/// Gives names and shapes random F32 values that keep activations near 1.
Checkpoint with_random_values(const std::vector<CheckpointTensor>& tensors);

std::vector<Token> random_tokens(int count, uint64_t seed = 1);

}  // namespace packdot
