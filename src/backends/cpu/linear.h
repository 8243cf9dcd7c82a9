// What linear.cpp needs from the kernels of a scheme.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/layout.h"
#include "backends/cpu/simd.h"

PACKDOT_SIMD_BEGIN

/// The form in which a kernel reads a token's activations. All zero bytes stand for zeros.
struct InputFormat {
  const char* name;
  int span;        ///< activations in a record
  int span_bytes;  ///< the size of a record
  /// Converts a row that is padded with zeros to whole records.
  void (*convert)(const float* row, int64_t spans, std::byte* records);
};

/// Adds the products of one tile with some tokens to `sums`, which start as zeros.
struct TileJob {
  const TiledWeights& weights;
  int64_t tile;
  const std::byte* input;
  int64_t input_stride;  ///< in bytes
  int64_t tokens;
  float* sums;  ///< [tokens, kTileRows]
  int64_t sums_stride;
};

/// Both functions give the same bits, so a token's result does not depend on its batch.
struct LinearKernel {
  const InputFormat* input;
  void (*multiply_one)(const TileJob& job);
  /// Takes a multiple of `batch` tokens.
  void (*multiply_batches)(const TileJob& job);
  int batch;
  /// From this many tokens on, padding them to a batch is quicker than taking them one by one.
  int worth_padding;
  /// How many tokens share a load of weights, where there are enough of them.
  int largest_batch = batch;
};

const LinearKernel& float_kernel(SchemeId scheme);
const LinearKernel& integer_kernel(SchemeId scheme);
/// These two take the schemes that offer activations: for Activations::Floats, and for Int8Rows.
const LinearKernel& widening_kernel(SchemeId scheme);
const LinearKernel& row_scaled_kernel(SchemeId scheme);

PACKDOT_SIMD_END
