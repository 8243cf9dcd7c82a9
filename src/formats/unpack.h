// The meeting point of file formats and back ends: a format knows how to unpack a row, and a back
// end knows how to lay unpacked rows out for its kernels.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "formats/scheme.h"
#include "packdot/format.h"

namespace packdot {

/// One row, with each field in an array of its own. The arrays are sized for the row rounded up to
/// a whole number of groups and of super-groups. Scales and offsets of groups past the row's end
/// are zero bits; codes there are arbitrary but finite, so pad activations with zeros.
struct UnpackedRow {
  UnpackedRow(Layout layout, int64_t cols);

  /// A byte for each weight. The dense kinds have their own bytes, and a grid has only the signs.
  std::vector<uint8_t> codes;
  std::vector<uint16_t> indices;        ///< of a grid's points
  std::vector<uint32_t> scales;         ///< the stored bits of each group's scale, zero-extended
  std::vector<uint32_t> offsets;        ///< likewise
  std::vector<uint16_t> super_scales;   ///< f16, for each super-group
  std::vector<uint16_t> super_offsets;  ///< likewise
  float row_scale = 1.0F;               ///< the row's own, times PackedMatrix::multiplier
};

/// The rows of one or more matrices of the same layout and width, stacked.
class RowSource {
 public:
  enum class Values : uint8_t { Any, Finite };

  /// Checks the parts' sizes. Their values are checked as rows are unpacked.
  explicit RowSource(std::vector<PackedMatrix> parts, Values values = Values::Any, int experts = 1);

  Values values() const { return values_; }
  Layout layout() const { return layout_; }
  int64_t rows() const { return rows_; }
  int64_t cols() const { return parts_.front().cols; }
  /// How many equal runs of the rows are multiplied apart.
  int experts() const { return experts_; }
  /// Whether any row's `row_scale` may differ from 1.
  bool has_row_scales() const;
  std::span<const PackedMatrix> parts() const { return parts_; }

  /// Safe to call from several threads.
  void unpack(int64_t row, UnpackedRow& out) const;

 private:
  std::vector<PackedMatrix> parts_;
  Values values_;
  int experts_;
  Layout layout_;
  int64_t rows_ = 0;
};

Layout layout_of(const PackedMatrix& matrix);

/// Refuses a weight or a scale that is not finite.
void check_finite(const PackedMatrix& matrix, int threads);

/// Whether any `row_scale` may differ from 1.
bool has_row_scales(const PackedMatrix& matrix);

/// The weights of an unpacked row, the first `out.size()` of them.
void decode_row(Layout layout, const UnpackedRow& row, std::span<float> out);

}  // namespace packdot
