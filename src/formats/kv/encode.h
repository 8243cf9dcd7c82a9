#pragma once

#include <cstddef>
#include <span>

#include "formats/kv/constants.h"
#include "formats/kv/layout.h"

namespace packdot::kv {

/// The choices that change a page's numbers but not its layout.
struct Fitting {
  int refine_steps = kRefineSteps;  ///< Lut
  float tanh_strength = 0;          ///< Lut: 0 for no preconditioner
  /// Lut: unless empty, receives the page as [tokens, padded_cols()] before its levels are rounded.
  std::span<float> unrounded = {};
  bool center = false;     ///< Sketch
  bool unit_gain = false;  ///< Turbo3
  /// Project with SvdShared: f16 [groups, rank, group]. Without it the coefficients are zero.
  const std::byte* shared_basis = nullptr;
};

/// Writes all layout.bytes of `page` from `values`, which are [tokens, head_size].
///
/// Kernels call this on many threads, so it refuses nothing. A number too large for f16 is stored
/// as NaN, and input that is not finite sets every bit, which is NaN in each array of floats.
/// Returns false in either case.
bool encode_page(const PageLayout& layout, std::span<const float> values, std::byte* page,
                 const Fitting& fitting = {});

}  // namespace packdot::kv
