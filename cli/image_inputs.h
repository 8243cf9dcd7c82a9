#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "arguments.h"
#include "packdot/denoiser.h"
#include "packdot/edit.h"

namespace packdot::cli {

/// The pictures and the arrays that `image` reads.
struct InputArguments {
  explicit InputArguments(Arguments& arguments);
  InputArguments(const InputArguments&) = delete;
  InputArguments& operator=(const InputArguments&) = delete;

  std::vector<std::filesystem::path> files() const;

  struct Noise {
    PictureSize size;
    std::vector<float> values;
  };
  /// For a picture of `size`, if that is known.
  Noise read_noise(const DenoiserConfig& config, int token_side,
                   std::optional<PictureSize> size) const;
  Text read_context(const DenoiserConfig& config) const;
  Edit read_edit(std::optional<PictureSize> size) const;

  std::vector<std::string> pictures;
  std::optional<float> strength;
  std::string context;
  std::string noise;
  std::string projection;
};

}  // namespace packdot::cli
