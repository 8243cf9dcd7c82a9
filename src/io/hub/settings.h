#pragma once

#include <filesystem>
#include <string>

namespace packdot::hub {

/// The environment variables of huggingface_hub, with its defaults.
struct Settings {
  Settings();

  std::string endpoint;  ///< with no slash at its end
  std::filesystem::path cache;
  std::string token;
  std::string certificates;  ///< empty for those of the system
  int timeout_seconds = 60;  ///< of silence from the server
  bool offline = false;
};

}  // namespace packdot::hub
