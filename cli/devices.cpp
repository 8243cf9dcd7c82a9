#include <fmt/format.h>

#include "commands.h"
#include "packdot/device.h"

namespace packdot::cli {

void devices_command(Arguments& arguments) {
  arguments.parse();
  for (const auto& [name, description, available] : list_devices()) {
    fmt::print("{:<16} {}{}\n", name, available ? "" : "unavailable: ", description);
  }
}

}  // namespace packdot::cli
