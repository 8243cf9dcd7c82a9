#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "packdot/host.h"

namespace packdot {

/// The message of an OutOfMemory. `where` is as in "the host".
inline std::string shortage(uint64_t needed, std::string_view where, std::optional<uint64_t> free) {
  return fmt::format("out of memory: cannot allocate {} on {}{}", readable_size(needed), where,
                     free ? fmt::format(", which has {} free", readable_size(*free)) : "");
}

}  // namespace packdot
