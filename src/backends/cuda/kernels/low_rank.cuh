// Pages whose keys are a mean plus a few multiples of a basis, for each group of channels. Both
// readers take a warp, and heads that are whole groups of at least 32.
#pragma once

#include "backends/cuda/kernels/halves.cuh"
#include "backends/cuda/kernels/page_source.h"
#include "backends/cuda/kernels/page_values.cuh"

namespace packdot::cuda {

class LowRankPage {
  using Array = kv::Array;
  static constexpr int kTokens = kCodedPageTokens;

 public:
  PACKDOT_DEVICE LowRankPage(const kv::PageLayout& layout, const std::byte* page)
      : layout_(layout), page_(page) {}

  /// For `score`, which finds it after the page.
  static PACKDOT_DEVICE void store_fixed_basis(const kv::PageLayout& layout, std::byte* page) {
    const PageFormat& format = layout.format;
#pragma unroll 1
    for (int i = lane(); i < format.rank * format.group; i += kWarp) {
      reinterpret_cast<uint16_t*>(page + layout.bytes)[i] =
          pack_f16x2(fixed_basis_at(format, i / format.group, i % format.group), 0.0F);
    }
  }

  /// Scores eight queries without expanding a key: they are projected on the basis, and then meet
  /// the coefficients. `queries` is an operand of page_products.cuh, placed across.
  PACKDOT_DEVICE void score(const uint2 (*queries)[kWarp], float* scores, int pitch) const {
#pragma unroll 1
    for (int segment = 0; segment < layout_.format.segments; ++segment) {
      float sums[kTokens / 8][4] = {}, of_mean[4] = {};
#pragma unroll 1
      for (int group = 0; group < layout_.groups; ++group) {
        const int part = group * layout_.format.segments + segment;
        const auto* own = queries + group * width() / 16;
        project(own, halves(Array::Mean) + part * width(), of_mean);
        const uint16_t* basis = layout_.fixed_basis()
                                    ? reinterpret_cast<const uint16_t*>(page_ + layout_.bytes)
                                    : halves(Array::Basis) + part * rank() * width();
#pragma unroll 1
        for (int first = 0; first < rank(); first += 8) {
          float projected[4] = {};
          project(own, basis + min(first + lane() / 4, rank() - 1) * width(), projected);
          add_terms(projected, group, first + lane() % 4 * 2, sums);
        }
      }
      const int start = layout_.format.segments == 1 ? 0 : layout_.segment_start(segment);
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        // Later segments write over the tokens beyond this one.
        const int token = i / 2 * 8 + lane() % 4 * 2 + i % 2;
        const float score = sums[i / 2][i % 2] + sums[i / 2][2 + i % 2] + of_mean[0];
        if (token >= start) scores[lane() / 4 * pitch + token] = score;
      }
    }
  }

  /// Writes every key as f16, as PageDecoder does, for one segment and up to kMostExpandedRank.
  template <class Places, int Warps>
  PACKDOT_DEVICE void expand(std::byte* to) const {
    const int row = lane() / 4, first_rank = lane() % 4 * 2;
#pragma unroll 1
    for (int group = 0; group < layout_.groups; ++group) {
      uint32_t coefficients[kTokens / 16][4];
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        const uint16_t* own = coefficients_of(i / 4 * 16 + i % 2 * 8 + row, group);
        coefficients[i / 4][i % 4] =
            pair_of(first_rank + i % 4 / 2 * 8, [&](int r) { return own[r]; });
      }
#pragma unroll 1
      for (int col = threadIdx.x / kWarp % Warps * 8; col < width(); col += 8 * Warps) {
        const auto basis = [&](int r) -> uint16_t {
          if (layout_.fixed_basis())
            return pack_f16x2(fixed_basis_at(layout_.format, r, col + row), 0.0F);
          return halves(Array::Basis)[(group * rank() + r) * width() + col + row];
        };
        const uint32_t low = pair_of(first_rank, basis), high = pair_of(first_rank + 8, basis);
        const int channel = group * width() + col + lane() % 4 * 2;
        const auto [mean] = load_aligned<2>(halves(Array::Mean) + channel, DType::F16);
#pragma unroll
        for (int tile = 0; tile < kTokens / 16; ++tile) {
          float keys[4] = {mean[0], mean[1], mean[0], mean[1]};
          mma_f16(keys, coefficients[tile], low, high);
          auto* own = reinterpret_cast<uint32_t*>(to + Places::offset(row, channel) +
                                                  16 * tile * Places::kPitch);
          own[0] = pack_finite_f16x2(keys[0], keys[1]);
          own[8 * Places::kPitch / 4] = pack_finite_f16x2(keys[2], keys[3]);
        }
      }
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE int rank() const { return layout_.format.rank; }
  PACKDOT_DEVICE int width() const { return layout_.format.group; }

  PACKDOT_DEVICE const uint16_t* halves(Array array) const {
    return reinterpret_cast<const uint16_t*>(layout_.find(page_, array));
  }
  PACKDOT_DEVICE const uint16_t* coefficients_of(int token, int group) const {
    return halves(Array::Coeffs) + (token * layout_.groups + group) * rank();
  }

  /// `at(first)` and the next, with zeros beyond the rank.
  template <class At>
  PACKDOT_DEVICE uint32_t pair_of(int first, At at) const {
    return join_halves(first < rank() ? at(first) : 0, first + 1 < rank() ? at(first + 1) : 0);
  }

  /// Lane 4g + t gives vector g, and adds the products of query g with vectors 2t and 2t + 1.
  PACKDOT_DEVICE void project(const uint2 (*queries)[kWarp], const uint16_t* vector,
                              float (&sums)[4]) const {
    const uint32_t* pairs = reinterpret_cast<const uint32_t*>(vector) + lane() % 4;
#pragma unroll 2
    for (int step = 0; step < width() / 16; ++step) {
      const uint2 q = queries[step][lane()];
      mma_f16(sums, {q.x, 0, q.y, 0}, pairs[8 * step], pairs[8 * step + 4]);
    }
  }

  /// For this lane's ranks r and r + 1. A projection may lie beyond f16's range, so the product is
  /// in tf32. Its eight spare rows take what tf32 drops of the projections.
  PACKDOT_DEVICE void add_terms(const float (&projected)[4], int group, int r,
                                float (&sums)[kTokens / 8][4]) const {
    uint32_t terms[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float own = r + i < rank() ? projected[i] : 0.0F;
      terms[2 * i] = __float_as_uint(own) & 0xFFFFE000;
      terms[2 * i + 1] = __float_as_uint(own - __uint_as_float(terms[2 * i]));
    }
#pragma unroll
    for (int n = 0; n < kTokens / 8; ++n) {
      const uint16_t* own = coefficients_of(8 * n + lane() / 4, group);
      const auto wide = [&](int i) {
        return __float_as_uint(widen_f16(own[min(r + i, rank() - 1)]));
      };
      mma_tf32(sums[n], terms, {wide(0), wide(1)});
    }
  }

  const kv::PageLayout& layout_;
  const std::byte* page_;
};

}  // namespace packdot::cuda
