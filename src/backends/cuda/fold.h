// Folding: a row's weights as int8 multiples of one step, which the integer tensor cores can add up
// across groups. The kernels do it in registers, so a matrix keeps only a factor for each row.
#pragma once

#include "backends/cuda/layout.h"
#include "formats/unpack.h"

namespace packdot::cuda {

/// Grids are left out for the cost of their lookups, 8-bit codes for having no bits to spare, and
/// float zero points for the shared memory that they take.
constexpr bool can_fold(SchemeId id) {
  const Scheme& scheme = scheme_of(id);
  if (scheme.has_supers()) return !scheme.has_grid();
  return id == SchemeId::Sign || id == SchemeId::Int2 || id == SchemeId::Int4 ||
         (scheme.offers_activations() && scheme.offset == OffsetKind::ZeroU8);
}

/// Whether the CPU's activations share their scales more widely than Operand::ByteGroups', which
/// more than makes up for the rounding of the weights.
constexpr bool rounds_less_than_cpu(SchemeId id) { return scheme_of(id).has_supers(); }

struct RowFold {
  float factor;  ///< takes the largest weight that the row's scales allow to 127; 0 if that is 0
  float spread;  ///< that weight over the mean of its groups' largest; not finite if it cannot fold
};

RowFold fold_of(const Layout& layout, const UnpackedRow& row, int64_t cols);

/// Whether rows with these folds lose little by them.
bool folds_well(std::span<const RowFold> rows);

}  // namespace packdot::cuda
