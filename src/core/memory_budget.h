// A system hands out more memory than it has, and kills a process that goes on to fill it. To
// refuse in time instead, large blocks count against what is free from when they are made until
// they are full.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "packdot/host.h"

namespace packdot {

/// Asking what is free reads several of the system's files, which small blocks are spared.
inline constexpr size_t kLeastChecked = size_t{16} << 20;

using HostRange = std::span<const std::byte>;

/// Throws OutOfMemory unless there is room to fill all these ranges.
void check_host_room(std::span<const HostRange> ranges);

/// The same for a block, which then counts as taken until `forget_block`.
void claim_block(HostRange block);
void forget_block(const std::byte* start);

}  // namespace packdot
