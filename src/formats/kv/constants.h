// The numbers on which the encoders of the host and of a device agree.
#pragma once

#include <array>

namespace packdot::kv {

/// Larger magnitudes are cut, so that no sum of squares overflows.
inline constexpr float kLargestInput = 0x1p40F;
inline constexpr float kLeastScale = 1e-8F;
inline constexpr float kLeastNorm = 1e-6F;
inline constexpr int kInt8Reach = 127;
inline constexpr std::array<float, 8> kCentroids = {-1.863F, -1.318F, -0.912F, -0.522F,
                                                    0.185F,  0.603F,  1.016F,  1.594F};

/// Lloyd's algorithm stops after so many steps, or after one that moves no level further than this.
inline constexpr int kRefineSteps = 6;
inline constexpr float kSettledMove = 1e-6F;

}  // namespace packdot::kv
