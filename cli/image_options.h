// The arguments that `image` and `bench image` share.
#pragma once

#include <string>
#include <vector>

#include "options.h"
#include "packdot/denoiser.h"
#include "packdot/picture.h"

namespace packdot::cli {

/// --size, the types of the linears, the profile, --device and -t.
struct DenoiserArguments {
  explicit DenoiserArguments(Arguments& arguments);

  DenoiserOptions options() const;
  PictureSize picture_size() const;
  Profile profile() const;

  DeviceArguments device;
  std::string size = "1024x1024";
  std::string type;
  std::vector<std::string> linears;
  bool rotate = false;
  int group = QuantizeOptions().group;
  bool force = false;
  bool profile_phases = false;
  bool profile_fine = false;
};

}  // namespace packdot::cli
