// The passes over a picture that surround a convolution's product.
#pragma once

#include "backends/cuda/kernels/kernel.h"

namespace packdot::cuda {

/// How blocks divide some rows of channels. A thread keeps to one run of channels, and goes through
/// its block's band of rows in batches.
struct ChannelTiling {
  static constexpr int kThreads = 256;
  static constexpr int kRun = 8;
  static constexpr int kBatch = 4;

  int rows;
  int channels;
  int lanes;    ///< the threads of a block that share a row: a power of two, at most a warp
  int columns;  ///< the blocks that share a row
  int band;     ///< whole batches

  constexpr int bands() const { return (rows + band - 1) / band; }
};

struct Moments {
  double sum;
  double squares;
};

/// One kernel finds the moments of each band and channel, and a block of the next joins a group's.
struct GroupNormArgs {
  Rows x;
  ChannelTiling tiling;
  Moments* moments;
  int group_channels;
  Rows weight;
  Rows bias;
  float eps;
  Rows y;
};

/// Makes a Convolution's u. With a side of 3, row m of y is the whole window around a pixel.
struct ActivateArgs {
  Rows x;
  ChannelTiling tiling;  ///< with a row for each tap of each pixel
  Rows factors;
  bool silu;
  bool upsample;
  int width;  ///< of u
  int height;
  int first_pixel;
  Rows y;
};

Kernel<GroupNormArgs> moments_kernel();
Kernel<GroupNormArgs> factors_kernel();
Kernel<ActivateArgs> activate_kernel(int side);

}  // namespace packdot::cuda
