// What the encoders of the modes share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "formats/kv/encode.h"

namespace packdot::kv {

/// The stored matrix, [rows, padded_cols()]. Magnitudes far beyond what any page holds are cut, so
/// that no later sum of squares overflows.
std::vector<float> stored_matrix(const PageLayout& layout, std::span<const float> values);

/// Stores `values` as f16. Returns false if one overflowed, and so became NaN.
bool store_halves(std::span<const float> values, std::byte* halves);

/// Fills the arrays of a page, whose other bytes are zero.
class PageWriter {
 public:
  PageWriter(const PageLayout& layout, std::byte* page);

  const PageLayout& layout() const { return layout_; }
  bool overflowed() const { return overflowed_; }
  std::byte* operator[](Array array) const { return layout_.find(page_, array); }

  void put_halves(Array array, std::span<const float> values);
  /// `codes` are [rows, padded_cols()].
  void put_codes(std::span<const uint8_t> codes);

 private:
  const PageLayout& layout_;
  std::byte* page_;
  bool overflowed_ = false;
};

// Each takes the stored matrix, and may overwrite it.
void encode_affine(std::span<float> matrix, PageWriter& page);
void encode_int8(std::span<float> matrix, PageWriter& page);
void encode_turbo3(std::span<float> matrix, const Fitting& fitting, PageWriter& page);
void encode_lut(std::span<float> matrix, const Fitting& fitting, PageWriter& page);
void encode_low_rank(std::span<float> matrix, const Fitting& fitting, PageWriter& page);

/// The f16 basis, [groups, rank, group], that best serves `values`, which are [any, head_size],
/// when they are cut into pages of this layout.
std::vector<std::byte> fit_shared_basis(const PageLayout& layout, std::span<const float> values);

}  // namespace packdot::kv
