// The sizes of a Hopper multiprocessor that the kernels are planned around.
#pragma once

namespace packdot::cuda {

/// The most shared memory that a block can have.
inline constexpr int kWholeSharedBytes = 227 * 1024;
/// A block that leaves room for one of the next kernel has this much: a little under half.
inline constexpr int kHalfSharedBytes = 112 * 1024;
/// The most that fits beside such a block. Two of these do not fit together.
inline constexpr int kOverHalfSharedBytes = 114 * 1024;

inline constexpr int kMostClusterBlocks = 8;
inline constexpr int kWarpgroup = 128;
/// The length of the swizzled rows that TMA writes and wgmma reads.
inline constexpr int kPanelBytes = 128;

}  // namespace packdot::cuda
