// The constants of rotary position embeddings, for QkNormRope.
#pragma once

#include <cstdint>
#include <vector>

#include "packdot/export.h"

namespace packdot {

enum class RopeScaling : uint8_t {
  None,
  Linear,  ///< every frequency is divided by the factor
  Yarn,    ///< only the slow ones are, and the magnitude grows
};

struct RopeSettings {
  int head_size = 0;
  double base = 10000;
  RopeScaling scaling = RopeScaling::None;
  double factor = 1;
  int64_t original_context = 0;  ///< for YaRN: the context before it was extended
  /// Empty, or one for each pair: a GGUF file's `rope_freqs`, or llama3_divisors().
  std::vector<float> divisors;
  double gain = 1;       ///< multiplies the magnitude
  bool truncate = true;  ///< for YaRN: the ends of its ramp are rounded to whole pairs
};

struct RopeTable {
  std::vector<float> frequencies;  ///< radians per position, for each pair
  float magnitude = 1.0F;
};

PACKDOT_API RopeTable rope_table(const RopeSettings& settings);

/// The defaults are those of Llama 3.1.
struct Llama3Scaling {
  double factor = 8;
  double low_frequency_factor = 1;
  double high_frequency_factor = 4;
  int64_t original_context = 8192;
};

PACKDOT_API std::vector<float> llama3_divisors(int head_size, double base,
                                               const Llama3Scaling& scaling = {});

}  // namespace packdot
