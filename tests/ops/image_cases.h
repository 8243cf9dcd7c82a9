// The VAE's products, against the reference.
#pragma once

#include "ops/harness.h"

namespace packdot {

struct ConvolutionCase {
  int64_t height, width, channels, outputs;
  int side;
  Format format = Format::F32;
  DType type = DType::F32;
  Placing placing = Placing::Packed;
};

enum Extra { kFactors = 1, kSilu = 2, kUpsample = 4, kBias = 8, kResidual = 16, kInPlace = 32 };

void expect_convolution(const Device& device, const ConvolutionCase& test, int extras);

struct WideAttentionCase {
  int64_t queries, keys, size;
  DType type;
  Placing placing;
  double reach;  ///< of the elements of queries and keys
};

void expect_wide_attention(const Device& device, const WideAttentionCase& test);

}  // namespace packdot
