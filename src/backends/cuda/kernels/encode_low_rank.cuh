// Sketch and project pages. A learned basis is the leading eigenvectors of a group's Gram matrix,
// which squares the condition number and so is kept in doubles.
#pragma once

#include <functional>

#include "backends/cuda/kernels/page_values.cuh"
#include "backends/cuda/kernels/page_writer.cuh"

namespace packdot::cuda {

/// Finds the bases of all groups at once, by Jacobi rotations that make the rows of each Gram
/// matrix orthogonal. Each row is then an eigenvector times its eigenvalue.
class BasisFitter {
  static constexpr int kPairLanes = 8;
  static constexpr int kMostSweeps = 30;  ///< about seven are usual
  static constexpr double kOrthogonal = 1e-7;
  /// Of a matrix whose trace is 1, a row with a smaller squared length is only rounding errors.
  static constexpr double kNoise = 1e-26;

 public:
  PACKDOT_DEVICE explicit BasisFitter(const PageWriter& page)
      : page_(page), side_(page.plan.side), rows_(page.layout.groups * side_) {}

  /// Writes [groups, rank, group] for some rows of the page.
  PACKDOT_DEVICE void fit(int first, int end, float* bases) const {
    multiply(first, end);
    for (int sweep = 0; sweep < kMostSweeps; ++sweep) {
      bool turned = false;
      for (int round = 0; round < side_ - 1; ++round) turned |= __syncthreads_or(turn_pairs(round));
      if (!turned) break;
    }
    pick(bases);
  }

 private:
  /// Counted over all groups. It ends in a spare element.
  PACKDOT_DEVICE double* row(int index) const {
    return reinterpret_cast<double*>(page_.scratch + page_.plan.first) + index * (side_ + 1);
  }

  PACKDOT_DEVICE void multiply(int first, int end) const {
    const int size = page_.layout.format.group;
    in_block(rows_ * side_, [&](int i) {
      const int group = i / side_ / side_, a = i / side_ % side_, b = i % side_;
      double sum = 0;
      for (int token = first; token < end && max(a, b) < size; ++token) {
        const float* values = page_.cell(token, group);
        sum = fma(double{values[a]}, double{values[b]}, sum);
      }
      row(i / side_)[b] = sum;
    });
    in_block(rows_, [&](int i) {
      double trace = 0;
      for (int j = 0; j < side_; ++j) trace += row(i - i % side_ + j)[j];
      row(i)[side_] = trace > 0 ? 1 / trace : 0;
    });
    in_block(rows_ * side_, [&](int i) { row(i / side_)[i % side_] *= row(i / side_)[side_]; });
  }

  /// The rounds of a sweep pair the rows as a tournament does. Returns whether this thread's
  /// turned.
  PACKDOT_DEVICE bool turn_pairs(int round) const {
    const int lane = threadIdx.x % kPairLanes, others = side_ - 1;
    bool turned = false;
    for (int first = 0; first < rows_ / 2; first += CompressArgs::kThreads / kPairLanes) {
      const int pair = first + threadIdx.x / kPairLanes;
      const int cols = pair < rows_ / 2 ? side_ : 0;
      const int k = pair % (side_ / 2), base = 2 * (pair - k);
      double* a = row(base + (k == 0 ? others : (round + k) % others));
      double* b = row(base + (round + others - k) % others);
      double aa = 0, bb = 0, ab = 0;
      for (int i = lane; i < cols; i += kPairLanes) {
        aa = fma(a[i], a[i], aa), bb = fma(b[i], b[i], bb), ab = fma(a[i], b[i], ab);
      }
      const auto total = [](double part) { return reduce_lanes<kPairLanes>(part, std::plus()); };
      aa = total(aa), bb = total(bb), ab = total(ab);
      if (fmin(aa, bb) <= kNoise || ab * ab <= kOrthogonal * kOrthogonal * aa * bb) continue;
      const double gap = (bb - aa) / 2;
      const double tangent = ab / (gap + copysign(sqrt(gap * gap + ab * ab), gap));
      const double cosine = rsqrt(1 + tangent * tangent), sine = cosine * tangent;
      for (int i = lane; i < cols; i += kPairLanes) {
        const double x = a[i], y = b[i];
        a[i] = cosine * x - sine * y, b[i] = sine * x + cosine * y;
      }
      turned = true;
    }
    return turned;
  }

  PACKDOT_DEVICE void pick(float* bases) const {
    const int size = page_.layout.format.group, rank = page_.layout.format.rank;
    in_block(page_.layout.groups * rank * size, [&](int i) { bases[i] = 0.0F; });
    in_block(rows_, [&](int i) {
      double squares = 0;
      for (int j = 0; j < side_; ++j) squares = fma(row(i)[j], row(i)[j], squares);
      row(i)[side_] = squares;
    });
    in_block(rows_, [&](int i) {
      const double own = row(i)[side_];
      const int first = i - i % side_;
      int place = 0;
      for (int j = first; j < first + side_; ++j) {
        place += row(j)[side_] > own || (row(j)[side_] == own && j < i);
      }
      if (place >= rank || own <= kNoise) return;
      float* basis = bases + (i / side_ * rank + place) * size;
      const double factor = rsqrt(own);
      for (int j = 0; j < min(side_, size); ++j) basis[j] = static_cast<float>(row(i)[j] * factor);
    });
  }

  const PageWriter& page_;
  int side_;
  int rows_;
};

PACKDOT_DEVICE void encode_low_rank(const PageWriter& page) {
  const kv::PageLayout& layout = page.layout;
  const PageFormat& format = layout.format;
  const int size = format.group, rank = format.rank, groups = layout.groups;
  const bool learned = layout.has(kv::Array::Basis);
  float* bases = page.scratch + page.plan.second;
  for (int segment = 0; segment < format.segments; ++segment) {
    const int first = layout.segment_start(segment), end = layout.segment_start(segment + 1);
    // A project page has one segment, and a sketch is not centred.
    in_block(format.mode == PageMode::Project ? groups * size : 0, [&](int i) {
      float sum = 0.0F;
      for (int row = first; row < end; ++row) sum += page.cell(row, i / size)[i % size];
      const float mean = sum / static_cast<float>(end - first);
      for (int row = first; row < end; ++row) page.cell(row, i / size)[i % size] -= mean;
      page.put_half(kv::Array::Mean, i, mean);
    });
    if (learned) {
      BasisFitter(page).fit(first, end, bases);
      in_block(groups * rank * size, [&](int i) {
        const int64_t part = i / (rank * size) * format.segments + segment;
        page.put_half(kv::Array::Basis, part * rank * size + i % (rank * size), bases[i]);
      });
    }
    in_block((end - first) * groups * rank, [&](int i) {
      const int index = first * groups + i / rank, r = i % rank;
      const float* basis = bases + (index % groups * rank + r) * size;
      float sum = 0.0F;
      for (int j = 0; j < size; ++j) {
        sum = fmaf(learned ? basis[j] : fixed_basis_at(format, r, j), page.cell(index)[j], sum);
      }
      page.put_half(kv::Array::Coeffs, int64_t{index} * rank + r, sum);
    });
  }
}

}  // namespace packdot::cuda
