// What a folder's quantization_config says, as far as its tensors do not.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace packdot::quantized {

enum class Method : uint8_t { None, Gptq, Awq, CompressedTensors, Fp8, ModelOpt, Mlx, Mxfp4 };

/// The weights that share a scale.
struct Tile {
  int64_t rows;
  int64_t cols;
};

struct Settings {
  Settings() = default;
  /// Refuses, by name, every variant that packdot would get wrong.
  explicit Settings(const nlohmann::json& config);

  struct Codes {
    int bits = 0;
    int64_t group = 0;  ///< 0: a whole row
  };

  Method method = Method::None;
  Codes codes;
  std::map<std::string, Codes> exceptions;  ///< MLX's, by module
  std::vector<Tile> tiles = {{128, 128}};   ///< those that are declared, besides a tensor and a row
  bool zeros_less_one = false;              ///< as GPTQ's first version stores them
  bool int8_activations = false;
};

}  // namespace packdot::quantized
