// Rounding that knows how much each error matters. It chooses anew the scale, the offset and the
// codes of one group of a row, under the super-group's scales that an ordinary quantiser chose.
#pragma once

#include <span>

#include "formats/unpack.h"

namespace packdot {

/// With e = values - what is stored, a group loses Σ importance[j] · (e[j] + Σ feedback[j][i] ·
/// e[i])², over i < j. All are in the order in which they are rounded.
struct GroupLoss {
  std::span<const int> columns;  ///< counted from the start of the group
  std::span<const float> importance;
  std::span<const float> feedback;  ///< a square; empty if errors do not interact
};

/// Whether round_group takes the format: those of GGUF with integer levels in groups up to 32.
bool can_weigh_errors(Format format);

/// Replaces `values` by what it stores.
void round_group(Layout layout, const GroupLoss& loss, int64_t group, std::span<float> values,
                 UnpackedRow& row);

/// `quantize`, given how much each column matters, for each of some equal runs of the rows.
PackedMatrix quantize_weighted(const PackedMatrix& source, Format format,
                               std::span<const float> importance, int threads);

}  // namespace packdot
