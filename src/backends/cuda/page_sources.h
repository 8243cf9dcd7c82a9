// The two pools of an Attention, each with the decoders that can read it.
#pragma once

#include <string>

#include "backends/cuda/kernels/attention.h"
#include "packdot/ops.h"

namespace packdot::cuda {

PageSource exact_source(const Attention& op);
/// Absent unless the op has compressed pages.
PageSource packed_source(const Attention& op);

/// The same for the kernels that decode a page once for many queries.
PageSource tile_source(const Attention& op);
PackedAttentionArgs with_packed_pages(const Attention& op, const AttentionArgs& args);

inline bool is_slow(const PageSource& source) {
  return source.pages > 0 && (source.keys.reading.codes == PageCodes::Other ||
                              source.values.reading.codes == PageCodes::Other);
}

/// For a description: nothing, or a comma, the formats and how they are read.
std::string describe_packed(const PageSource& packed);

}  // namespace packdot::cuda
