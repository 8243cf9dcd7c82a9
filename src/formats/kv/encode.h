#pragma once

#include <cstddef>
#include <span>

#include "formats/kv/layout.h"

namespace packdot::kv {

/// Writes all layout.bytes of `page` from `values`, which are [tokens, head_size].
///
/// Kernels call this on many threads, so it refuses nothing: a number too large for f16 saturates,
/// and input that is not finite gives some valid page.
void encode_page(const PageLayout& layout, std::span<const float> values, std::byte* page);

}  // namespace packdot::kv
